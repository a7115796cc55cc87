"""Tiled convolutions give torch's own results, and are used only where they can."""

import random

import pytest
import torch
from support import close, flat_weights, trained, wrap
from torch import nn
from torch.utils.checkpoint import checkpoint

from art_flat import evaluate
from art_flat.core import winograd
from art_flat.core.attacks import slope
from art_flat.core.winograd import TiledConvolutions
from art_flat.interop.classifier import network_of
from art_flat.runtime.hardware import Hardware


@pytest.fixture
def tiled(monkeypatch):
    """Small layers use tiles too, on any processor. Gives the shape of each input that did."""
    monkeypatch.setattr(Hardware, "gains_from_tiles", True)
    for name, value in {"_LEAST_CHANNELS": 2, "_LEAST_FILL": 0, "_TILES_AT_ONCE": 5}.items():
        monkeypatch.setattr(winograd, name, value)
    shapes, convolve = [], winograd._Filter.convolve
    monkeypatch.setattr(
        winograd._Filter, "convolve", lambda self, x, bias: shapes.append(x.shape) or convolve(self, x, bias)
    )
    return shapes


def frozen(*arguments, **settings):
    return nn.Conv2d(*arguments, **settings).requires_grad_(False)


def images(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()


def two_convolutions():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 4, 3, 1, 1), nn.SiLU(), nn.Conv2d(4, 6, 3, 1, 1), nn.BatchNorm2d(6), nn.SiLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(6 * 64, 10))


@pytest.mark.parametrize("seed", range(25))
def test_outputs_and_two_orders_of_gradient_are_torchs_own(tiled, seed):
    torch.manual_seed(seed)
    examples, channels, out, height, width = (random.Random(seed + 100 * i).randint(2, 13) for i in range(5))
    layer = frozen(channels, out, 3, padding="same" if seed % 3 else 1, bias=bool(seed % 2))
    x = images(examples - 1, channels, height - 1, width - 1)

    def results():
        y = layer(x).sigmoid_()
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(first.square().sum(), x)

    with TiledConvolutions(least_tiles=0):
        found = results()
    assert len(tiled) == 4 and found[0].is_contiguous(memory_format=torch.channels_last)
    for ours, theirs in zip(found, results(), strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).norm() < 2e-5 * theirs.norm()


@pytest.mark.parametrize(
    "layer",
    [
        frozen(4, 4, 3, stride=2, padding=1),
        frozen(4, 4, 3),
        frozen(4, 4, 3, padding=1, dilation=2),
        frozen(4, 4, 3, padding=1, groups=2),
        frozen(4, 4, 3, padding=1, padding_mode="reflect"),
        frozen(4, 4, 5, padding=1),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.utils.parametrizations.weight_norm(frozen(4, 4, 3, padding=1)),
        lambda x, layer=frozen(4, 4, 3, padding=1): layer(x.contiguous()),  # noqa: B008
        lambda x, layer=frozen(4, 4, 3, padding=1): layer(x[0]),  # noqa: B008
        lambda x, layer=frozen(4, 4, 3, padding=1).double(): layer(x.double()),  # noqa: B008
        torch.autocast("cpu")(frozen(4, 4, 3, padding=1).forward),
    ],
)
def test_other_convolutions_are_left_to_torch(tiled, layer):
    x = images(2, 4, 8, 8)
    with TiledConvolutions(least_tiles=0):
        found = layer(x)
    assert not tiled and torch.equal(found, layer(x))


@pytest.mark.parametrize(
    ("shape", "gains"),
    [
        ((4, 64, 8, 8), True),
        ((4, 128, 7, 7), True),
        ((4, 32, 8, 8), False),
        ((3, 64, 8, 8), False),
        ((16, 128, 2, 2), False),
    ],
)
def test_only_wide_layers_with_enough_full_tiles_use_them(shape, gains):
    layer = frozen(shape[1], shape[1], 3, padding=1)
    with TiledConvolutions():
        found = layer(images(*shape))
    assert (found.grad_fn.name() == "_ConvolutionBackward") == gains


@pytest.mark.parametrize(
    ("device", "vectors", "name", "gains"),
    [
        ("cpu", "AVX2", "AMD EPYC", True),
        ("cpu", "AVX512", "Intel Xeon 2.00GHz", True),
        ("cpu", "AVX512", "AMD EPYC", False),
        ("cpu", "DEFAULT", "Apple M2", False),
        ("cuda", "AVX2", "AMD EPYC", False),
    ],
)
def test_only_processors_with_fast_products_use_them(monkeypatch, device, vectors, name, gains):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    assert Hardware(torch.device(device)).gains_from_tiles == gains


def test_each_attack_sees_the_weights_as_they_now_are(tiled):
    net, x, y = network_of(wrap(two_convolutions())), torch.rand(4, 1, 8, 8), torch.arange(4)
    with net.accelerated(x, torch.float32):
        for _ in range(2):
            tiled.clear()
            expected = slope(net, x, y).gradient
            with net.repeating():
                close(slope(net, x, y).gradient, expected)
            assert len(tiled) == 2
            net.model[2].weight.data.neg_()


def test_training_and_evaluation_give_the_same_results_with_tiles(digits, tiled, monkeypatch):
    def results():
        classifier, x, y = wrap(two_convolutions()), digits[0][:256], digits[1][:256]
        trained(classifier, x, y, "pgd", epochs=2)
        in_training = len(tiled)
        report = evaluate(classifier, x[:64], y[:64], eps=0.1, attacks="pgd", verbose=False)
        return flat_weights(classifier), report.robust, in_training

    weights, robust, in_training = results()
    assert 0 < in_training < len(tiled) and 0 < robust < 1
    monkeypatch.setattr(Hardware, "gains_from_tiles", False)
    tiled.clear()
    plain_weights, plain_robust, _ = results()
    close(weights, plain_weights, 1e-3)
    assert not tiled and robust == plain_robust


@pytest.mark.parametrize(
    "call", [lambda net, x: checkpoint(net, x, use_reentrant=False), lambda net, x: torch.vmap(net)(x[None])[0]]
)
def test_a_model_that_cannot_take_tiles_runs_without(digits, tiled, call):
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = two_convolutions()
            del self.net[3]

        def forward(self, x):
            return call(self.net, x)

    model, x = Wrapped(), digits[0][:32]
    y = model(torch.from_numpy(x)).argmax(1).numpy()
    wrapped, plain = (evaluate(net, x, y, eps=0.01, attacks="pgd", verbose=False) for net in (model, model.net))
    assert 0 < wrapped.robust == plain.robust < 1
