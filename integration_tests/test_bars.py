"""Progress bars in a terminal and in a log."""

import pytest

from art_flat.runtime.bars import progress_bar


@pytest.mark.parametrize(("terminal", "updates"), [(True, 60), (False, 6)])
def test_a_progress_bar_is_redrawn_seldom_in_a_log(terminal, updates, capsys, monkeypatch):
    now = 0.0
    monkeypatch.setattr("tqdm.std.time", lambda: now)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    with progress_bar("training", 60, True) as bar:
        capsys.readouterr()
        for _ in range(60):
            now += 1
            bar.update()
        assert capsys.readouterr().err.count("training") == updates
