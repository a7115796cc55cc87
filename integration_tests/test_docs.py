"""The manual's examples, run as a reader would: page by page, top to bottom.

``python`` and ``sh`` blocks are run, and a block whose first line is ``# NAME.py`` or ``# NAME.toml`` is saved under
that name. ``console`` blocks need a GPU, a download or much time.
"""

import importlib
import re
import shlex
import sys
from pathlib import Path

import pytest
from support import ROOT, cli

from art_flat.methods import METHODS

README, MANUAL = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))


def blocks(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    monkeypatch.syspath_prepend(".")
    names, ran = {"__name__": "reader"}, 0
    for language, text in blocks(page):
        if file := re.match(r"# (\S+\.(?:py|toml))\n", text):
            Path(file[1]).write_text(text, encoding="utf-8")
            monkeypatch.delitem(sys.modules, Path(file[1]).stem, raising=False)  # Another page's file of that name.
            importlib.invalidate_caches()
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
            ran += 1
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "art-flat" and cli(*arguments).stdout
                ran += 1
    assert ran


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_method_is_documented():
    page = (ROOT / "docs/methods.md").read_text("utf-8")
    assert [name for name in METHODS if f"| `{name}`" not in page and f", `{name}` |" not in page] == []


def test_the_readmes_script_trains_a_robust_model():
    (script,) = [text for language, text in blocks(README) if language == "python"]
    exec(compile(script, "README.md", "exec"), names := {})
    assert names["report"].clean > 0.95 and names["report"].robust > 0.75
