"""The economies that keep a short job short give the same answers as the long way round."""

import pytest
import torch
from support import close, convnet, mlp, python, trained, wrap
from torch import nn

from art_flat.core.attacks import GradientAttack
from art_flat.interop import classifier as adapter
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


@pytest.mark.parametrize("size", [1, 3, 20])
def test_points_that_share_a_pass_keep_their_own_losses(digits, size):
    model = convnet().eval()
    loss = nn.CrossEntropyLoss(weight=torch.arange(1.0, 11), reduction="sum")
    probe = Probe(*network_and_threat(model, loss=loss), *(torch.tensor(part[:size]) for part in digits))
    points = [torch.rand_like(probe.x) for _ in range(19)]
    close(probe.losses_at(iter(points)).mean(0), torch.stack([loss(model(point), probe.y) for point in points]), 1e-4)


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
