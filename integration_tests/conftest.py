import os

# Two test processes share two cores; this also reaches the commands that tests start.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest  # noqa: E402
from replay import CpuRecorder  # noqa: E402
from support import cli, load_digit_arrays  # noqa: E402


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ART_FLAT_DATA", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def pictures(request, monkeypatch):
    """Every page builds its figures. Painting them takes seconds, so only tests marked ``pictures`` do that."""
    if not request.node.get_closest_marker("pictures"):
        monkeypatch.setattr("art_flat.report.page._png", lambda figure: "")


@pytest.fixture(scope="session")
def digits():
    return load_digit_arrays()


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """A finished run folder. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("runs") / "digits"
    cli("fit", "--epochs", 4, "--out", folder)
    return folder


@pytest.fixture
def recorder(monkeypatch):
    """Training in the test runs on the stand-in for CUDA graphs."""
    stand_in = CpuRecorder()
    monkeypatch.setattr("art_flat.runtime.capture.recorder_for", lambda device: stand_in)
    return stand_in
