"""Adversarial weight perturbation, against the paper's algorithm written with a second model."""

import copy

import pytest
import torch
import torchattacks
from support import close, convnet, flat_weights, mlp, trained, wrap
from torch.nn.functional import cross_entropy

from art_flat import AdversarialLoss, InputError
from art_flat.methods import METHODS

GAMMA, RATE, IN_ORDER = 0.05, 0.1, {"shuffle": False}
CANNOT = ("free", "yopo", "liet")


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, RATE)


@pytest.fixture
def batch(digits):
    return torch.tensor(digits[0][:32]), torch.tensor(digits[1][:32])


@pytest.mark.parametrize("foreign", [False, True])
def test_one_step_by_hand(batch, foreign):
    (x, y), model = batch, convnet()
    attacked, leaf = copy.deepcopy(model).train(not foreign), x.clone().requires_grad_()
    adversarial = (x + 0.1 * torch.autograd.grad(cross_entropy(attacked(leaf), y), leaf)[0].sign()).clamp(0, 1)
    proxy = copy.deepcopy(model)
    cross_entropy(proxy(adversarial), y).backward()
    shifts = [
        GAMMA * weight.norm().item() * weight.grad / weight.grad.norm() if weight.ndim > 1 else 0
        for weight in proxy.parameters()
    ]
    for weight, shift in zip(model.parameters(), shifts, strict=True):
        weight.data += shift
    cross_entropy(model(adversarial), y).backward()
    for weight, shift in zip(model.parameters(), shifts, strict=True):
        weight.data -= RATE * weight.grad + shift

    classifier = wrap(convnet(), plain_sgd)
    method = torchattacks.FGSM(classifier.model, 0.1) if foreign else "fgsm"
    trained(classifier, x, y, method, awp=GAMMA, fit=IN_ORDER)
    close(dict(classifier.model.state_dict()), dict(model.state_dict()))
    assert not torch.allclose(flat_weights(model), trained(wrap(convnet(), plain_sgd), x, y, "fgsm"), atol=1e-3)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in (*CANNOT, "dropout-schedule", "elle")])
def test_both_passes_see_one_attack(batch, name):
    """A vanishing perturbation then leaves the method as it was. Two methods draw more than their attack does."""
    close(trained(wrap(convnet()), *batch, name, awp=1e-12), trained(wrap(convnet()), *batch, name))


@pytest.mark.parametrize("name", CANNOT)
def test_methods_that_cannot_take_it_say_so(batch, name):
    with pytest.raises(InputError, match="`awp`"):
        trained(wrap(mlp()), *batch, name, awp=GAMMA)


def test_it_waits_for_its_warm_up(batch):
    def after(epochs, **options):
        return trained(wrap(mlp()), *batch, "fgsm", epochs=epochs, **options)

    waiting = {"awp": GAMMA, "awp_warmup_epochs": 2}
    assert torch.equal(after(2, **waiting), after(2)) and not torch.equal(after(3, **waiting), after(3))


def test_it_is_replayed_from_a_graph(batch, recorder):
    def run(**options):
        return trained(wrap(convnet()), *batch, "flat-trades", epochs=8, awp=GAMMA, **options)

    close(run(), run(cuda_graphs=False), 1e-6)
    assert recorder.replays >= 4


def test_in_the_users_own_loop(batch):
    model = convnet()
    AdversarialLoss(model, "fgsm", eps=0.1, eps_ramp_steps=0, awp=GAMMA)(*batch).backward()
    plain_sgd(model.parameters()).step()
    close(flat_weights(model), trained(wrap(convnet(), plain_sgd), *batch, "fgsm", awp=GAMMA))
