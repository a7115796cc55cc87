"""``art-flat fit`` and its run folder."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import COMMAND, ROOT, cli, cli_json, python, refusal, same_state, saved_weights

from art_flat import load
from art_flat.data import load_data
from art_flat.recipes import shipped
from art_flat.runs import Config, RunFolder
from art_flat.runs.config import requested
from art_flat.runs.defaults import resolve
from art_flat.runs.optimizers import rate_curve
from art_flat.settings.declaration import declared
from art_flat.settings.run import RecipeKeywords, flag, is_table


def test_bare_fit_is_robust_on_digits():
    done = subprocess.run([*COMMAND, "fit", "--json"], capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert result["clean"] > result["fgsm"] >= result["pgd"] >= 0.85 and not result["warnings"]
    # The output that the README shows is a real one, to within what another processor's rounding does.
    shown = float(re.search(r"^  robust +([\d.]+)%", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)[1])
    assert result["robust"] == pytest.approx(shown / 100, abs=0.04) and shown > 80
    assert "training" in done.stderr and "Warning" not in done.stderr and "leaked" not in done.stderr
    files = {"config.toml", "history.jsonl", "model.pt", "model.pt2", "checkpoint.pt", "evaluation.json", "report.html"}
    assert files <= {path.name for path in Path("runs/digits").iterdir()}
    test = load_data("digits").test
    assert (load("runs/digits").predict(test.x[:]).argmax(1) == test.y).mean() == result["clean"]


def test_help_imports_nothing_heavy():
    script = "import sys, art_flat_cli.app; print([name for name in ('torch', 'numpy', 'art') if name in sys.modules])"
    assert python(script).strip() == "[]"
    assert all(command in cli("--help").stdout for command in ("fit", "evaluate", "report", "compare", "submit"))


def test_a_runs_config_is_a_recipe_that_repeats_it(digits_run):
    printed = cli("fit", "--recipe", digits_run / "config.toml", "--examples", 40, "--out", "again").stdout
    assert all(word in printed for word in ("clean", "FGSM", "PGD"))
    same_state(saved_weights("again"), saved_weights(digits_run))
    assert Path("again/config.toml").read_text() == (digits_run / "config.toml").read_text()


def resolved(recipe=None, **flags):
    return resolve(requested(recipe, flags), (3, 32, 32), np.arange(50_000) % 10)


def test_flags_override_the_recipe():
    paper = resolved("flat-paper")
    assert (paper.method_settings["lam"], paper.eps_ramp_epochs, paper.ema, paper.model_settings) == (1.5, 0, None, {})
    changed = resolved("flat-paper", method="fgsm", eps="16/255", optimizer="adamw")
    assert (changed.method_settings, changed.eps, changed.lr, changed.epochs) == ({}, 16 / 255, 1e-3, 50)


def test_without_a_gpu_the_default_is_the_laptop_recipe_and_a_named_one_stands():
    assert resolved(data="CIFAR-10", device="cpu") == resolved("cifar10-laptop", device="cpu")
    assert resolved(data="photos", device="cpu").model == "quicknet"
    named = resolved("cifar10", device="cpu")
    assert (named.model, named.epochs, named.label_smoothing) == ("resnet18", 38, 0)


def test_every_setting_is_a_flag_and_reaches_the_trainer():
    usage = cli("fit", "--help").stdout
    assert [name for name in declared(RecipeKeywords) if not is_table(name) and flag(name) not in usage] == []
    settings = ["--no-cuda-graphs", "--guard", "warn", "--set", "guard.tolerance=0.2", "--augment", "crop, flip"]
    cli("fit", *settings, "--label-smoothing", 0.1, "--epochs", 1, "--attacks", "fgsm", "--out", "run")
    config = RunFolder.open("run").config()
    assert (config.guard.policy, config.guard.tolerance, config.cuda_graphs) == ("warn", 0.2, False)
    assert (config.augment, config.precision) == ("crop", "float32")


@pytest.mark.parametrize("name", shipped())
def test_shipped_recipes_train(name, digits):
    from art_flat import runs

    np.savez("small.npz", x=digits[0][:200], y=digits[1][:200])
    run = runs.fit(
        name,
        data="small.npz",
        epochs=3,
        batch_size=16,
        model_settings={"width": 4},
        extras=False,
        guard="none",
        eps_ramp_epochs=0,
    )
    assert run.finished and run.history[-1]["loss"] < run.history[0]["loss"]


def test_rate_curves():
    def rates(steps, **settings):
        return [rate_curve(Config(epochs=50, **settings), 10)(step) for step in steps]

    assert rates([0, 399, 400, 450], schedule="step") == pytest.approx([1, 1, 0.1, 0.01])
    assert rates([0, 125, 250, 499], schedule="one-cycle") == pytest.approx([0, 0.5, 1, 0], abs=0.005)
    assert rates([75, 499], schedule="linear") == pytest.approx([1, 0], abs=0.005)
    assert rates([0, 500], schedule="cosine", cycle_epochs=100) == pytest.approx([1, 0.5])
    assert rates([15, 99, 160, 499], schedule="linear", extended_from=[10]) == pytest.approx([1, 0, 1, 0], abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--eps", "8"], "Did you mean 8/255"),
        (["--eps", "8/0"], "not a number"),
        (["--eps", "nan"], "finite"),
        (["--method", "flatt"], "Did you mean 'flat'"),
        (["--recipe", "cifar-10"], "Did you mean 'cifar10'"),
        (["--data", "cifar"], "Did you mean 'cifar10'"),
        (["--epochs", "0", "--batch-size", "0"], "2 problems"),
        (["--set", "method.k=2"], "less than 1"),
        (["--set", "model.wdth=2"], "Did you mean 'width'"),
        (["--set", "augment=rotate"], "Unknown augmentation"),
        (["--set", "out=x"], "Unknown"),
        (["--set", "nonsense"], "KEY=VALUE"),
        (["--guard", "maybe"], "guard"),
        (["--accumulate", "999"], "cannot be split"),
        (["--epochs", "1000000000"], "--epochs"),
        (["--batch-size", "1000000000000"], "--batch-size"),
        (["--class-weights", "cat=2"], "Unknown class 'cat'"),
        (["--resume"], "needs the run's folder"),
        (["--resume", "--out", "nothing"], "no run to resume"),
        *([] if torch.cuda.is_available() else [(["--device", "cuda"], "sees no GPU")]),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(arguments, message):
    assert message in refusal("fit", *arguments)
    assert not list(Path().glob("runs/*"))


def test_the_wheel_holds_all_that_a_run_needs():
    ignored = shutil.ignore_patterns(".*", "runs.*", "build", "*.egg-info", "__pycache__")
    for name in ("art_flat", "cli"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    expected = {path.relative_to("source").as_posix() for path in Path("source").glob("*/**/*.*")}
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "./source"], check=True
    )
    packed = zipfile.ZipFile(next(Path().glob("*.whl"))).namelist()
    assert expected <= {name.replace("art_flat_cli/", "cli/") for name in packed}


def test_a_format_1_run_folder_opens_whole():
    """The folder was written by the first release, and must never be regenerated."""
    run = RunFolder(Path(shutil.copytree(ROOT / "integration_tests" / "format-1", "run")))
    shutil.copy("run/data.npz", ".")
    saved, weights = run.evaluations()[0], run.weights()
    test = load_data("data.npz").test
    assert (load("run").predict(test.x[:]).argmax(1) == test.y).mean() == saved.clean
    assert len(run.history()) == 2 and run.diagnostics()["surface"].shape == (7, 7)
    cli("report", "run")
    assert "left out" not in Path("run/report.html").read_text()
    cli("fit", "--resume", "--out", "run")
    same_state(run.weights(), weights)


def test_the_best_weights_and_the_adversarial_examples(digits_run):
    found = cli_json("evaluate", digits_run / "best.pt", "--attacks", "pgd", "--adversarial", "broken.npz")
    broken = np.load("broken.npz")
    assert len(broken["x"]) == round((found["clean"] - found["robust"]) * found["examples"]) > 0
    assert (broken["y"] != broken["predicted"]).all()


def test_a_recipe_mixes_in_extra_data(digits):
    x, y = digits
    np.savez("few.npz", x_train=x[:40], y_train=y[:40], x_test=x[1500:], y_test=y[1500:])
    np.savez("more.npz", x=x[40:1500], y=y[40:1500])
    settings = 'data = "few.npz"\nmodel = "cnn"\neps = 0.05\nepochs = 60\nlr = 0.01\naugment = "none"\n'
    settings += 'method = "fgsm"\nvalidate_every = 20\n'
    Path("alone.toml").write_text(settings)
    Path("mixed.toml").write_text(settings + 'extra_data = "more.npz"\nextra_share = 0.75\n')
    alone, mixed = (cli_json("fit", "--recipe", f"{name}.toml", "--attacks", "fgsm") for name in ("alone", "mixed"))
    assert mixed["clean"] > alone["clean"] + 0.05
