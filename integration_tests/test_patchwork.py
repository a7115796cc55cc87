"""Passes computed in patches give the model's own outputs, for less work, and are used only where they can."""

import random

import pytest
import torch
from support import close
from torch import fx, nn

from art_flat import evaluate
from art_flat.core import patchwork
from art_flat.core.patchwork import Patchwork
from art_flat.evaluation.attacks import autoattack


@pytest.fixture(autouse=True)
def small_models_too(monkeypatch):
    monkeypatch.setattr(patchwork, "_LEAST_PIXELS", 1)
    monkeypatch.setattr(patchwork, "_LEAST_PRODUCTS", 1)
    torch.manual_seed(0)


class Residual(nn.Module):
    """Its ``middle`` is given the maps of a convolution."""

    def __init__(self, middle=torch.relu):
        super().__init__()
        self.register_buffer("mean", torch.rand(1, 3, 1, 1))
        self.first, self.norm, self.middle = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), middle
        self.second, self.shortcut = nn.Conv2d(4, 6, 3, 2, 1), nn.Conv2d(4, 6, 1, 2)
        self.head = nn.Sequential(nn.LeakyReLU(0.3, inplace=True), nn.Flatten(), nn.Linear(6 * 64, 4))

    def forward(self, x):
        x = self.middle(self.norm(self.first((x - self.mean) / 0.25)))
        out = self.second(x)
        out += self.shortcut(x)
        return self.head(out)


class Gated(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate, self.by_place = gate, nn.Parameter(torch.rand(16, 16))

    def forward(self, x):
        return x * self.gate(x, self.by_place)


def traced(model):
    return fx.symbolic_trace(model.eval()).eval()


def with_a_new_window(x, chance):
    height, width = x.shape[2:]
    top, left, changed = chance.randrange(height), chance.randrange(width), x.clone()
    changed[..., top : top + chance.randint(0, 5), left : left + chance.randint(1, 5)].uniform_()
    return changed


@torch.no_grad()
def assert_follows_a_search(model, x, chance):
    """Examples take some changes, drop others, and leave the batch."""
    patched = Patchwork(traced(model))
    close(patched(x), model(x))
    for step in range(12):
        if step % 5 == 4:
            patched.narrow(kept := torch.randperm(len(x))[1:].sort().values)
            x = x[kept]
        tried = with_a_new_window(x, chance)
        close(patched(tried), model(tried))
        patched.adopt(taken := torch.randperm(len(x))[: chance.randint(0, len(x))])
        x[taken] = tried[taken]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_any_kernel_stride_padding_and_dilation_give_the_models_own_maps(seed):
    chance = random.Random(seed)

    def pair(low, high):
        return chance.randint(low, high), chance.randint(low, high)

    layers = [
        nn.Conv2d(2, 4, pair(1, 4), pair(1, 3), pair(0, 2), pair(1, 2), groups=chance.randint(1, 2)),
        chance.choice([nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.MaxPool2d(2, ceil_mode=True), nn.ELU(inplace=True)]),
        nn.Conv2d(4, 3, pair(1, 4), padding=chance.choice(["same", "valid"])),
        nn.Conv2d(3, 3, 3, padding=1, padding_mode=chance.choice(["zeros", "circular"])),
    ]
    assert_follows_a_search(nn.Sequential(*layers), torch.rand(4, 2, *pair(30, 40)), chance)


@pytest.mark.parametrize(
    "middle",
    [
        torch.relu,
        nn.PReLU(4),
        nn.GroupNorm(2, 4),
        nn.BatchNorm2d(4, track_running_stats=False),
        Gated(lambda x, _: x.mean((2, 3), keepdim=True)),
        Gated(lambda _, by_place: by_place),
        Gated(lambda x, _: x),
        lambda x: x.flip(3) + x,
    ],
)
def test_branches_and_layers_that_look_beyond_a_pixel_give_the_models_own_outputs(middle):
    assert_follows_a_search(Residual(middle), torch.rand(5, 3, 16, 16), random.Random(0))


@torch.no_grad()
def test_only_the_surroundings_of_a_change_are_convolved():
    model, x, seen = traced(Residual()), torch.rand(2, 3, 16, 16), []
    patched = Patchwork(model)
    patched(x)
    model.first.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[2:]))
    for corner in (2, 10):
        x[..., corner : corner + 2, corner] += 1
        patched(x)
        patched.adopt(torch.arange(2))
    assert seen == [(6, 5), (6, 5)]


def test_a_model_is_refused_if_it_is_small_or_patches_would_change_its_outputs(monkeypatch):
    x = torch.rand(4, 3, 16, 16)
    hooked = traced(Residual())
    hooked.first.register_forward_hook(lambda _, __, out: out - out.mean((2, 3), keepdim=True))
    assert Patchwork.suits(traced(Residual()), x)
    for model in (hooked, traced(Residual(lambda x: (x.mul_(-2), x)[1])), traced(nn.Sequential(nn.Flatten()))):
        assert not Patchwork.suits(model, x)
    monkeypatch.setattr(patchwork, "_LEAST_PRODUCTS", 4 * (3 * 4 * 9 * 256 + 4 * 6 * (9 + 1) * 64))
    assert Patchwork.suits(traced(Residual()), x) and not Patchwork.suits(traced(Residual()), x[:3])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_square_finds_the_same_in_patches_no_larger_than_its_windows(monkeypatch, precision):
    model, x, areas = Residual().eval(), torch.rand(24, 3, 16, 16), []
    y, difference = model(x).argmax(1).numpy(), patchwork._difference
    monkeypatch.setattr(autoattack.square_stage, "__defaults__", (150,))

    def recorded(x, base):
        areas.append((patch := difference(x, base)).values.shape[2:].numel())
        return patch

    def attacked(**threat):
        settings = {"attacks": "square", "precision": precision, "checks": False, "verbose": False}
        return evaluate(model, x.numpy(), y, **threat, **settings)

    monkeypatch.setattr(patchwork, "_difference", recorded)
    attacked(eps=0.3, norm=2)
    assert not areas
    patched = attacked(eps=0.02)
    assert len(areas) > 150 and sorted(areas)[120] <= 9
    monkeypatch.setattr(patchwork, "_LEAST_PRODUCTS", 1e18)
    assert 0 < patched.robust == attacked(eps=0.02).robust < 1
