"""Small models, data and command runners for the tests."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from art_flat_cli.app import app
from sklearn.datasets import load_digits
from torch import nn
from typer.testing import CliRunner

from art_flat import FastAdversarialTrainer

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "art_flat_cli"]


def load_digit_arrays():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return (digits.images[order, None] / 16).astype(np.float32), digits.target[order]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def convnet(outputs=10, seed=0, norm=True, dropout=0.0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(1, 6, 3, padding=1, bias=False),
        nn.BatchNorm2d(6) if norm else nn.Identity(),
        nn.ReLU(),
        nn.Conv2d(6, 8, 3, 2, 1),
        nn.SiLU(),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(128, outputs),
    )


def mlp(outputs=10, seed=0, width=32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Tanh(), nn.Linear(width, outputs))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=1e-3)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=3e-3)


def wrap(model, optimizer=sgd, **settings):
    usual = {"loss": nn.CrossEntropyLoss(), "input_shape": (1, 8, 8), "nb_classes": 10, "clip_values": (0, 1)}
    chosen = optimizer(model.parameters()) if optimizer and list(model.parameters()) else None
    return PyTorchClassifier(model, optimizer=chosen, **(usual | {"device_type": "cpu"} | settings))


def trainer_for(classifier, method="flat", **options):
    """Unguarded and unramped, so that steps can be worked by hand."""
    usual = {"eps": 0.1, "eps_ramp_epochs": 0, "guard": None, "seed": 0, "verbose": False}
    return FastAdversarialTrainer(classifier, method, **(usual | options))


def flat_weights(owner):
    model = owner if isinstance(owner, nn.Module) else owner.model
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def trained(classifier, x, y, method="flat", *, batch_size=32, epochs=1, fit=None, **options):
    trainer_for(classifier, method, **options).fit(x, y, batch_size, epochs, **(fit or {}))
    return flat_weights(classifier)


def close(first, second, tolerance=1e-5):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=tolerance)


def same_state(first, second):
    assert first.keys() == second.keys()
    assert all(torch.equal(first[key], second[key]) for key in first)


def events(trainer):
    return [event["kind"] for record in trainer.history for event in record["events"]]


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def refusal(*arguments):
    """The message of a command that must end as a user's mistake."""
    message = cli(*arguments, status=2).stderr
    assert "Traceback" not in message
    return message


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def saved_weights(run):
    return torch.load(Path(run) / "model.pt", weights_only=True)


def blobs(count, shape, classes=2, seed=0):
    """uint8 images whose class is a fixed pattern under noise."""
    patterns = np.random.default_rng(1).integers(40, 216, (classes, *shape))
    y = np.arange(count) % classes
    return (patterns[y] + np.random.default_rng(seed).integers(-40, 40, (count, *shape))).astype(np.uint8), y
