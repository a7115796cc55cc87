"""No command loses a run, or a file that it did not write."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support import COMMAND, cli, cli_json, refusal, same_state, saved_weights

from art_flat import load, runs

QUICK = {"model": "mlp", "method": "fgsm", "attacks": ["fgsm"], "examples": 20, "verbose": False}
FLAGS = ["--attacks", "fgsm", "--examples", 20]


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def raising(error, after=1):
    def callback(record):
        if record["epoch"] > after:
            raise error

    return [callback]


@pytest.fixture
def run(digits_run):
    return Path(shutil.copytree(digits_run, "run"))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failed_overwrite_leaves_the_old_run_and_can_be_resumed(run, error):
    before = contents()
    with pytest.raises(error):
        runs.fit(out=run, overwrite=True, epochs=3, callbacks=raising(error), **QUICK)
    assert contents() == before and load(run)
    resumed = runs.fit(out=run, resume=True, extras=False)
    same_state(saved_weights(run), saved_weights(runs.fit(epochs=3, extras=False, **QUICK).folder.path))
    assert len(resumed.history) == 3 and not resumed.folder.evaluations() and not (run / "model.pt2").exists()


def test_a_killed_overwrite_leaves_the_old_run(run):
    before = contents()
    process = subprocess.Popen([*COMMAND, "fit", "--out", "run", "--overwrite", "--epochs", "999", "--quiet"])
    while not list(run.glob(".*/checkpoint.pt")) and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -9 and contents() == before and load(run)


@pytest.mark.parametrize("moves", [0, 1, 4])
def test_a_kill_while_the_new_run_moves_in_is_mended_by_the_next_reader(run, monkeypatch, moves):
    done, real = [], Path.replace

    def dying(source, target):
        if source.parent.name == ".moving" and len(done) == moves:
            raise SystemExit
        done.extend([source] * (source.parent.name == ".moving"))
        return real(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", dying)
        runs.fit(out=run, overwrite=True, epochs=1, extras=False, **QUICK)
    assert load(run) and runs.RunFolder.open(run).config().model == "mlp"
    assert {"weights.pt", "history.jsonl", "checkpoint.pt"} <= contents().keys() and "report.html" not in contents()


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("page.html", ["report", "run", "--out", "page.html"]),
        ("page.html", ["evaluate", "run", "--out", "page.html"]),
        ("mine/evaluation.json", ["evaluate", "run", "--out", "mine"]),
        ("curve.png", ["evaluate", "run", "--plot", "curve.png"]),
        ("found.npz", ["evaluate", "run", "--adversarial", "found.npz"]),
        ("mine/results.tex", ["compare", "--methods", "fgsm", "--out", "mine"]),
        ("mine/weights.pt", ["fit", "--out", "mine", "--overwrite"]),
        ("mine/config.toml", ["fit", "--out", "mine", "--overwrite"]),
        ("run/weights.pt", ["fit", "--out", "run", "--overwrite"]),
        ("run/model.onnx", ["fit", "--out", "run", "--overwrite", "--onnx"]),
    ],
)
def test_a_users_file_is_refused_before_any_work(run, name, command):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    assert Path(name).name in refusal(*command)
    assert Path(name).read_text() == "mine"


def test_our_own_files_are_replaced_and_a_users_page_in_a_run_is_kept(run):
    (run / "report.html").write_text("mine")
    for suffix in ("png", "png", "svg", "svg", "pdf", "pdf"):
        cli("evaluate", run, *FLAGS, "--eps", "0.05,0.1", "--plot", f"curve.{suffix}")
    assert (run / "report.html").read_text() == "mine"


def test_a_finished_run_without_checkpoints_is_not_trained_again(run):
    for path in run.glob("checkpoint*"):
        path.unlink()
    before = contents()
    runs.fit(out=run, resume=True, callbacks=raising(AssertionError, after=0), extras=False)
    assert contents() == before
    assert "no checkpoint" in refusal("fit", "--resume", "--out", run, "--epochs", 9)


def test_an_extension_keeps_the_finished_run_until_it_is_done(run):
    shutil.copytree(run, "straight")
    before, history = contents(), runs.RunFolder(run).history()
    with pytest.raises(KeyboardInterrupt):
        runs.fit(out=run, resume=True, epochs=6, callbacks=raising(KeyboardInterrupt, after=5), verbose=False)
    assert contents() == before
    extended = runs.fit(out=run, resume=True, extras=False, verbose=False)
    assert [record["loss"] for record in extended.history[:4]] == [record["loss"] for record in history]
    assert extended.history[-1]["loss"] < history[-1]["loss"] and extended.config.epochs == 6
    runs.fit(out="straight", resume=True, epochs=6, extras=False, verbose=False)
    same_state(saved_weights(run), saved_weights("straight"))


def test_a_read_only_run_is_evaluated_and_left_alone(run, monkeypatch):
    # Tests may run as root, whom permissions do not stop.
    access, before = os.access, sorted(run.rglob("*")) + [contents()]
    monkeypatch.setattr(os, "access", lambda path, mode, **options: Path(path) != run and access(path, mode, **options))
    assert cli_json("evaluate", run, *FLAGS)["clean"] > 0.8
    assert sorted(run.rglob("*")) + [contents()] == before
