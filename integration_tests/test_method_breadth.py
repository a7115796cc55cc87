"""Every method, on every kind of model and through the command."""

import pytest
import torch
from support import adam, cli_json, trained, trainer_for, wrap
from torch import nn

from art_flat import InputError
from art_flat.methods import METHODS, method_named


class RowAttention(nn.Module):
    """Attention over an image's rows, as its first layer, with the batch in the second axis."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 32, dropout)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.encoder(x[:, 0].transpose(0, 1)).transpose(0, 1).flatten(1))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", METHODS)
def test_learns_with_attention(digits, name, precision):
    shorter = {key: 2 for key in ("steps", "replays", "m", "n") if key in METHODS[name].model_fields}
    trainer = trainer_for(wrap(RowAttention(), adam), METHODS[name](**shorter), eps=0.02, precision=precision)
    trainer.fit(digits[0][:480], digits[1][:480], 32, 2)
    assert (trainer.predict(digits[0]).argmax(1) == digits[1]).mean() > 0.35


def test_dropout_in_attention_is_shared_by_flats_three_points(digits):
    trainer = trainer_for(wrap(RowAttention(dropout=0.3), adam), eps=0)
    trainer.fit(digits[0][:96], digits[1][:96], 32, 1)
    assert abs(trainer.history[0]["lpr"]) < 1e-4


def test_a_method_says_what_it_cannot_train(digits):
    linear = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    with pytest.raises(InputError, match="shows none"):
        trained(wrap(linear), *digits, "dropout-schedule")
    with pytest.raises(InputError, match="Did you mean 'flat'"):
        method_named("flatt")


@pytest.mark.parametrize("name", METHODS)
def test_learns_robust_digits_through_the_command_line(name, monkeypatch):
    monkeypatch.setattr("art_flat.runs.fitting._write_products", lambda *_, **__: None)
    settings = ["--lr", 0.02, "--set", "model.width=8", "--validation", 0, "--attacks", "pgd"]
    result = cli_json("fit", "--method", name, "--epochs", 2 if name == "free" else 5, *settings)
    assert result["clean"] > 0.9
    assert result["pgd"] < 0.75 if name == "standard" else result["pgd"] > 0.75
