"""Checkpoints across releases, changes of code, and runs that are given more epochs.

Release 90cfa79 wrote format-1-unfinished: ``command`` was stopped while the guard was recovering, and ``python`` after
two of the four epochs of ``old_script``, whose whole run gave uninterrupted.pt. Never write them again.
"""

import shutil

import numpy as np
import pytest
import torch
from support import ROOT, adam, cli, close, convnet, flat_weights, mlp, same_state, trained, trainer_for, wrap
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR

from art_flat import FastAdversarialTrainer, InputError, load
from art_flat.engine.checkpoints import Checkpoints
from art_flat.methods import FGSM, FLAT
from art_flat.runs import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::art_flat.RobustnessWarning")


@pytest.fixture
def released():
    shutil.copytree(ROOT / "integration_tests" / "format-1-unfinished", ".", dirs_exist_ok=True)


@pytest.fixture
def few(digits):
    return digits[0][:64], digits[1][:64]


def old_script(method="flat", epochs=4, width=4, gamma=0.5, **changes):
    layers = nn.Conv2d(1, width, 3), nn.BatchNorm2d(width), nn.SiLU(), nn.Flatten(), nn.Linear(36 * width, 10)
    classifier = wrap(nn.Sequential(*layers), lambda parameters: torch.optim.AdamW(parameters, 0.01))
    settings = {"eps": 0.03, "augment": "crop", "ema": 0.9, "seed": 0, "verbose": False} | changes
    trainer, data = FastAdversarialTrainer(classifier, method, **settings), np.load("data.npz")
    scheduler = MultiStepLR(classifier.optimizer, [1, 3], gamma)
    trainer.fit(data["x"], data["y"], 32, epochs, scheduler=scheduler, checkpoint_dir="python")
    return trainer


def test_a_released_checkpoint_ends_where_that_release_would_have(released, monkeypatch):
    monkeypatch.setattr("art_flat.core.precision._WORTH_BFLOAT16", 0)
    trainer = old_script()
    # BatchNorm cancels the first bias, so its gradient is rounding noise, which Adam follows and the mean tracks.
    states = trainer.classifier.model.state_dict(), torch.load("python/uninterrupted.pt")
    close(*({key: state[key] for key in state.keys() - {"0.bias", "1.running_mean"}} for state in states), 2e-3)
    assert trainer.precision == "float32" and [record["epoch"] for record in trainer.history] == [1, 2, 3, 4]
    same_state(old_script().classifier.model.state_dict(), trainer.classifier.model.state_dict())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"method": FLAT(k=0.1)}, "the method"),
        ({"eps": 0.04}, "the threat model"),
        ({"augment": True}, "augment"),
        ({"awp": 0.01}, "awp"),
        ({"guard": "flat"}, "guard"),
        ({"precision": "bfloat16"}, "precision"),
        ({"gamma": 0.1}, "the scheduler"),
        ({"width": 5}, "the model"),
        ({"epochs": 5}, "nb_epochs"),
    ],
)
def test_a_released_checkpoint_still_refuses_changes(released, change, named):
    with pytest.raises(InputError, match=f"^Cannot resume python: {named} was"):
        old_script(**change)


def test_a_released_run_resumes_in_the_middle_of_a_recovery(released):
    before = RunFolder.open("command").history()
    cli("fit", "--resume", "--out", "command")
    history, data = RunFolder.open("command").history(), np.load("data.npz")
    assert len(history) == 40 and history[: len(before)] == before
    assert history[len(before)]["guard_steps"] > 0
    later = [event["kind"] for record in history[len(before) :] for event in record["events"]]
    assert later[0] != "alarm" and "recovered" in later
    assert (load("command").predict(data["x"]).argmax(1) == data["y"]).mean() > 0.5


def test_a_new_setting_refuses_nothing_until_it_is_changed(few):
    def later_release(**settings):
        return type("FGSM", (FGSM,), {"__annotations__": {"added": int}, "added": 3, "__module__": __name__})(
            **settings
        )

    trained(wrap(mlp()), *few, "fgsm", epochs=2, fit={"checkpoint_dir": "run", "callbacks": [lambda record: True]})
    with pytest.raises(InputError, match="the method was {'added': 3}, and is now {'added': 4}"):
        trained(wrap(mlp()), *few, later_release(added=4), epochs=2, fit={"checkpoint_dir": "run"})
    resumed = trained(wrap(mlp()), *few, later_release(), epochs=2, fit={"checkpoint_dir": "run"})
    assert torch.equal(resumed, trained(wrap(mlp()), *few, "fgsm", epochs=2))


def test_a_newer_format_is_refused(few, tmp_path):
    Checkpoints(tmp_path, {}).save({"format": 99})
    with pytest.raises(InputError, match="newer art-flat"):
        trained(wrap(mlp()), *few, fit={"checkpoint_dir": tmp_path})


def test_a_resumed_run_keeps_its_precision(few):
    first = {"checkpoint_dir": "run", "callbacks": [lambda record: True]}
    trained(wrap(mlp()), *few, epochs=2, precision="bfloat16", fit=first)
    trainer = trainer_for(wrap(mlp()))
    trainer.fit(*few, 32, 2, checkpoint_dir="run")
    assert trainer.precision == "bfloat16"
    assert torch.equal(flat_weights(trainer.classifier), trained(wrap(mlp()), *few, epochs=2, precision="bfloat16"))


def test_a_finished_run_takes_more_epochs(few):
    def sitting(epochs, rates, ramp=None, **fit):
        classifier = wrap(convnet(), adam)
        scheduler = LambdaLR(classifier.optimizer, lambda step: rates[step] if step < len(rates) else 0.0)
        trainer = trainer_for(classifier, eps_ramp_epochs=ramp, ema=0.9, guard="pgd")
        trainer.fit(*few, 4, epochs, scheduler=scheduler, scheduler_interval="step", **fit)
        return trainer

    rates = [1.0] * 32 + [0.5] * 32
    sitting(2, rates[:32], checkpoint_dir="run")
    sitting(4, rates, checkpoint_dir="run", callbacks=[lambda record: True])
    extended = sitting(4, rates, checkpoint_dir="run")
    same_state(extended.classifier.model.state_dict(), sitting(4, rates, ramp=0.2).classifier.model.state_dict())
    assert [record["lr"] for record in extended.history] == [3e-3, 3e-3, 1.5e-3, 1.5e-3]
    with pytest.raises(InputError, match="nb_epochs was 4"):
        sitting(3, rates, checkpoint_dir="run")
