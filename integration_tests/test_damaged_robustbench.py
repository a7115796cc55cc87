"""However robustbench is damaged, the message ends in the commands that mend it."""

import base64
import hashlib
import sys
from pathlib import Path

import pytest

from art_flat import InputError
from art_flat.evaluation.zoo import import_robustbench

REAL = {"__init__.py": "from .eval import benchmark\n", "eval.py": "benchmark = 1\n", "utils.py": "year = 2024\n"}
OLD = {"__init__.py": "", "utils.py": "year = 2022\n"}


def record(name, files):
    folder = Path(f"site/{name}-9.9.dist-info")
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 9.9\n")
    hashes = {file: base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()) for file, text in files.items()}
    (folder / "RECORD").write_text("".join(f"robustbench/{f},sha256={h.decode()[:-1]},1\n" for f, h in hashes.items()))


@pytest.fixture
def install(monkeypatch):
    """Lays out a site folder whose records promise both packages' files, ahead of the real one."""

    def forget():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "robustbench"}

    def lay_out(files):
        record("robustbench", REAL)
        record("torchattacks", OLD)
        Path("site/robustbench").mkdir()
        for name, text in files.items():
            Path("site/robustbench", name).write_text(text)
        monkeypatch.syspath_prepend("site")

    loaded = forget()
    yield lay_out
    forget()
    sys.modules.update(loaded)


@pytest.mark.parametrize(
    "files",
    [
        REAL | OLD,
        REAL | {"utils.py": OLD["utils.py"]},
        {name: REAL[name] for name in ("__init__.py", "eval.py")},
        REAL | {"eval.py": "def ("},
        REAL | {"__init__.py": "\n"},
    ],
    ids=["overwritten", "mixed", "missing", "cut short", "emptied"],
)
def test_damage_ends_in_the_commands_that_mend_it(install, files):
    install(files)
    with pytest.raises(InputError) as refusal:
        import_robustbench()
    pip, uv = str(refusal.value).splitlines()[-2:]
    assert pip.endswith("-m pip install --force-reinstall --no-deps robustbench==9.9")
    assert uv.strip().startswith("uv pip install") and uv.endswith("--reinstall --no-deps robustbench==9.9")


def test_a_users_own_edit_is_no_damage(install):
    install(REAL | {"eval.py": "benchmark = 2\n"})
    assert import_robustbench().benchmark == 2
