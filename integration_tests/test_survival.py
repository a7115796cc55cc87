"""Resuming exactly, after any kind of ending."""

import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import COMMAND, adam, cli, convnet, events, refusal, same_state, saved_weights, sgd, trainer_for, wrap
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from art_flat import Guard, InputError, Muon, TrainingError
from art_flat.methods import METHODS
from art_flat.runs import RunFolder

SCHEDULERS = [
    lambda optimizer: OneCycleLR(optimizer, 0.01, total_steps=1000),
    lambda optimizer: MultiStepLR(optimizer, [1, 2]),
    lambda optimizer: LambdaLR(optimizer, lambda epoch: np.interp(epoch, [0, 3], [1, 0.1])),
    lambda optimizer: ReduceLROnPlateau(optimizer, patience=0, threshold=0.9),
]


def interrupt_after(epoch):
    def callback(record):
        if record["epoch"] > epoch:
            raise KeyboardInterrupt

    return [callback]


def sitting(data, method="flat", *, variety=0, epochs=3, fit=None, **options):
    """A fresh model, optimizer and scheduler, as a new process would build them."""
    classifier = wrap(convnet(dropout=0.1), [adam, sgd, Muon][variety % 3])
    trainer = trainer_for(
        classifier, method, **({"eps_ramp_epochs": 2, "ema": 0.9, "augment": "crop", "guard": "pgd"} | options)
    )
    trainer.fit(*data, 16, epochs, scheduler=SCHEDULERS[variety % 4](classifier.optimizer), **(fit or {}))
    return trainer


def assert_resumes(make_data, method="flat", *, after=1, **options):
    whole = sitting(make_data(), method, **options)
    with pytest.raises(KeyboardInterrupt):
        sitting(make_data(), method, fit={"checkpoint_dir": "run", "callbacks": interrupt_after(after)}, **options)
    epochs = []
    resumed = sitting(make_data(), method, fit={"checkpoint_dir": "run", "callbacks": [epochs.append]}, **options)
    same_state(resumed.get_classifier().model.state_dict(), whole.get_classifier().model.state_dict())
    assert [r | {"seconds": 0} for r in resumed.history] == [r | {"seconds": 0} for r in whole.history]
    assert epochs[0]["epoch"] == after + 1
    return whole


@pytest.fixture
def few(digits):
    return digits[0][:70], digits[1][:70]


@pytest.mark.filterwarnings("ignore::art_flat.RobustnessWarning")
@pytest.mark.parametrize("name", METHODS)
def test_every_method_resumes_bit_for_bit(few, name):
    assert_resumes(lambda: few, name, variety=list(METHODS).index(name))


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_shuffling_loader_resumes(few, own_generator):
    def data():
        generator = torch.Generator().manual_seed(3) if own_generator else None
        return DataLoader(TensorDataset(*map(torch.tensor, few)), 16, shuffle=True, generator=generator), None

    assert_resumes(data)


@pytest.mark.filterwarnings("ignore::art_flat.RobustnessWarning")
def test_the_guards_state_resumes(digits):
    options = {"guard": Guard(tolerance=0, steps=2), "eps": 0.15, "epochs": 16, "eps_ramp_epochs": 0.5}
    data = digits[0][:480], digits[1][:480]
    # Stop in the middle of a recovery.
    after = next(record["epoch"] for record in sitting(data, "fgsm", **options).history if record["guard_steps"])
    whole = assert_resumes(lambda: data, "fgsm", after=after, **options)
    assert "alarm" in events(whole)


@pytest.fixture
def interrupted(few):
    with pytest.raises(KeyboardInterrupt):
        sitting(few, fit={"checkpoint_dir": "run", "callbacks": interrupt_after(2)})
    return Path("run/checkpoint.pt")


@pytest.mark.parametrize("damage", [lambda data: data[:999], lambda data: data[:9000] + b"\xff" * 64 + data[9064:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(few, interrupted, damage):
    interrupted.write_bytes(damage(interrupted.read_bytes()))
    resumed = sitting(few, fit={"checkpoint_dir": "run"})
    same_state(resumed.get_classifier().model.state_dict(), sitting(few).get_classifier().model.state_dict())


def test_a_full_disk_costs_no_checkpoint(few, interrupted, monkeypatch):
    def full(state, path):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = {path.name: path.read_bytes() for path in Path("run").glob("*.pt")}
    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(TrainingError, match="disk full"):
        sitting(few, fit={"checkpoint_dir": "run"})
    assert {path.name: path.read_bytes() for path in Path("run").glob("*.pt")} == before and len(before) == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"eps": 0.2}, "threat model"),
        ({"epochs": 4}, "nb_epochs"),
        ({"method": "fgsm"}, "method"),
        ({"variety": 4}, "optimizer"),
    ],
)
def test_changed_settings_are_refused(few, interrupted, change, named):
    with pytest.raises(InputError, match=f"{named} was"):
        sitting(few, fit={"checkpoint_dir": "run"}, **change)


def test_changed_data_is_refused(few, interrupted):
    with pytest.raises(InputError, match="the data was"):
        sitting((few[0], few[1][::-1]), fit={"checkpoint_dir": "run"})


SETTINGS = [
    "--epochs",
    "6",
    "--limit",
    "400",
    "--method",
    "hybrid",
    "--set",
    "ema=0.9",
    "--set",
    "augment=crop",
    "--set",
    "model.width=4",
]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    cli("fit", *SETTINGS, "--examples", 20, "--out", folder := tmp_path_factory.mktemp("whole"))
    return folder


@pytest.mark.parametrize(
    ("ending", "once_there_is", "status"),
    [
        (signal.SIGKILL, "config.toml", -9),
        (signal.SIGKILL, "checkpoint.previous.pt", -9),
        (signal.SIGTERM, "checkpoint.pt", 143),
        (signal.SIGINT, "checkpoint.pt", 130),
    ],
)
def test_the_command_survives_a_kill(uninterrupted, ending, once_there_is, status):
    def hearing_ctrl_c():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    process = subprocess.Popen(
        [*COMMAND, "fit", *SETTINGS, "--out", "run"], stderr=subprocess.PIPE, preexec_fn=hearing_ctrl_c
    )
    while not Path("run", once_there_is).exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    try:
        assert "Another process" in refusal("fit", "--resume", "--out", "run")
    finally:
        process.send_signal(ending)
        process.send_signal(signal.SIGCONT)
    assert b"Traceback" not in process.communicate()[1] and process.returncode == status
    assert "--resume" in refusal("evaluate", "run")
    cli("fit", "--resume", "--out", "run", "--examples", 20)
    same_state(saved_weights("run"), saved_weights(uninterrupted))
    assert len(RunFolder.open("run").history()) == 6


def test_the_command_refuses_changed_settings_and_data(digits):
    np.savez("data.npz", x=digits[0][:99], y=digits[1][:99])
    cli("fit", *(first := ["--data", "data.npz", "--epochs", 1, "--attacks", "fgsm", "--out", "run"]))
    assert "was 0, and is now 2" in refusal("fit", "--resume", "--out", "run", "--seed", 2)
    cli("fit", *first, "--resume")
    np.savez("data.npz", x=digits[0][:99] / 2, y=digits[1][:99])
    assert "data has changed" in refusal("fit", "--resume", "--out", "run")


def test_a_run_is_never_overwritten_unasked(digits_run):
    def contents():
        return {path.name: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    shutil.copytree(digits_run, "run")
    Path("run/mine.txt").write_text("notes")
    before = contents()
    assert "--overwrite" in refusal("fit", "--out", "run")
    assert "8/255" in refusal("fit", "--out", "run", "--overwrite", "--eps", 8)
    assert contents() == before
    cli("fit", "--out", "run", "--overwrite", "--epochs", 1, "--attacks", "fgsm")
    assert len(RunFolder.open("run").history()) == 1 and contents()["mine.txt"] == b"notes"
    Path("config.toml").write_text("mine = true")
    assert "already holds config.toml" in refusal("fit", "--out", ".", "--resume", "--epochs", 1)
    assert Path("config.toml").read_text() == "mine = true"
