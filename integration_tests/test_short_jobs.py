"""The economies that keep a short job short give the same answers as the long way round."""

import gc
import platform

import numpy as np
import pytest
import torch
from support import close, convnet, mlp, python, trained, wrap
from torch import nn

from art_flat import adapter
from art_flat.attacks import GradientAttack, slope
from art_flat.engine.cpu_kernels import quick_gradients
from art_flat.engine.fast_path import draws_random_numbers
from art_flat.lazy import collector_paused
from art_flat.overfitting.probe import Probe


def network_and_threat(model, eps=0.1, norm="inf", **settings):
    classifier = wrap(model, **settings)
    return adapter.network_of(classifier), adapter.threat_of(classifier, eps, norm)


@pytest.mark.parametrize("norm, eps", [("inf", 0.003), ("inf", 0.1), ("inf", 0.4), ("2", 0.6)])
def test_dropping_broken_examples_finds_the_same_points(digits, norm, eps):
    model = mlp()
    trained(wrap(model), *digits, "standard", epochs=2)
    net, threat = network_and_threat(model, eps, norm)
    x, y = (torch.tensor(part[:200]) for part in digits)
    attack, start = GradientAttack(net, threat, steps=9, step_size=0.2), threat.random_start(x)
    path = torch.stack([start, *(following for _, following in attack.walk(x, y, start))])
    wrong = torch.stack([model(point).argmax(1) != y for point in path])
    first_wrong_or_last = torch.where(wrong.any(0), wrong.int().argmax(0), 9)

    sizes, given = [], start.clone()
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    points, found = attack.search(x, y, start)
    assert torch.equal(found, wrong.any(0)) and torch.equal(start, given) and attack.steps == 9
    close(points, path[first_wrong_or_last, torch.arange(200)])
    assert (sum(sizes) < 200 * 10) == (eps > 0.01)


@pytest.mark.parametrize("seed", range(12))
def test_the_folded_gradient_is_the_convolutions_own(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    kernel, stride, padding, dilation = (
        tuple(rng.integers(*span, 2).tolist()) for span in [(1, 5), (1, 4), (0, 3), (1, 3)]
    )
    first = nn.Conv2d(1, 16, kernel, stride, padding, dilation, bias=bool(seed % 2))
    model = nn.Sequential(first, nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 10))
    x, y = torch.rand(3, 1, 11, 14), torch.arange(3)
    net, _ = network_and_threat(model, input_shape=(1, 11, 14))
    usual, nodes = slope(net, x, y).gradient, []
    with quick_gradients(model):
        first.register_forward_hook(lambda layer, inputs, output: nodes.append(output.grad_fn.name()))
        close(slope(net, x, y).gradient, usual, 1e-7)
        net(x.clone().requires_grad_()).sum().backward()
    slope(net, x, y)
    assert ["Folded" in node for node in nodes] == [True, False, False] and first.weight.grad.any()


@pytest.mark.parametrize("size", [1, 3, 20])
def test_points_that_share_a_pass_keep_their_own_losses(digits, size):
    model = convnet().eval()
    loss = nn.CrossEntropyLoss(weight=torch.arange(1.0, 11), reduction="sum")
    probe = Probe(*network_and_threat(model, loss=loss), *(torch.tensor(part[:size]) for part in digits))
    points = [torch.rand_like(probe.x) for _ in range(19)]
    close(probe.losses_at(iter(points)).mean(0), torch.stack([loss(model(point), probe.y) for point in points]), 1e-4)


def test_dropout_is_noticed_even_if_it_drops_nothing_in_the_trial():
    def noticed(model):
        return draws_random_numbers(network_and_threat(model)[0], torch.rand(2, 1, 8, 8))

    assert noticed(convnet(dropout=1e-6))
    assert not noticed(convnet()) and not noticed(convnet(dropout=0.5).eval())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is tuned.")
def test_freed_memory_is_reused_during_a_job_and_given_back_after():
    script = """
import mmap, pathlib, torch
from art_flat.engine.memory import memory_reused

def held():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20

def kept_after_a_pass():
    torch.ones(50 << 20)
    return held() - before

before, cpu = held(), torch.device("cpu")
with memory_reused(cpu):
    with memory_reused(cpu):
        pass
    print(kept_after_a_pass())
print(held() - before, kept_after_a_pass())
"""
    during, after, later = map(int, python(script).split())
    assert during > 180 and after < 30 and later < 30


@pytest.mark.parametrize(
    "name, unused",
    [
        ("evaluate", ["art_flat.methods", "art_flat.overfitting.guard", "art_flat.data.images", "matplotlib"]),
        ("FastAdversarialTrainer", ["art_flat.evaluation.evaluate", "art_flat.data.images", "matplotlib"]),
    ],
)
def test_a_name_imports_only_what_it_needs(name, unused):
    script = f"import gc, sys; from art_flat import {name}; print(gc.isenabled(), set(sys.argv) & set(sys.modules))"
    assert python(script, *unused).strip() == "True set()"


def test_the_collector_is_left_as_it_was():
    with pytest.raises(ImportError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()
