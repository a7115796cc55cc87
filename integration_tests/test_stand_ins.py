"""The trainers that stand in for ART's, and ART's attacks on the device, against ART itself."""

import inspect

import art.defences.trainer
import numpy as np
import pytest
import torch
import torchattacks
from art.attacks.evasion import DeepFool, FastGradientMethod, ProjectedGradientDescent
from art.data_generators import NumpyDataGenerator
from support import adam, close, flat_weights, mlp, trained, wrap
from torch import nn

import art_flat
from art_flat import FastAdversarialTrainer, InputError
from art_flat.interop.classifier import network_of
from art_flat.interop.translation import on_device

NAMES = [f"AdversarialTrainer{name}" for name in ("MadryPGD", "FBFPyTorch", "TRADESPyTorch", "AWPPyTorch")]
AS_ART = {"eps_ramp_epochs": 0, "guard": None, "ema": None, "verbose": False}


class Whole(nn.Module):
    """ART's trainers fail on a bare ``nn.Sequential``."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x)


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def pgd(classifier, **settings):
    usual = {"eps": 0.1, "eps_step": 0.04, "max_iter": 3, "verbose": False}
    return ProjectedGradientDescent(classifier, **usual | settings)


@pytest.fixture
def few(digits):
    return digits[0][:48], np.eye(10, dtype=np.float32)[digits[1][:48]]


@pytest.mark.parametrize("name", NAMES)
def test_the_signatures_begin_as_arts_do(name):
    def positional(function):
        found = inspect.signature(function).parameters.values()
        return [(one.name, one.default) for one in found if one.kind is one.POSITIONAL_OR_KEYWORD]

    theirs, ours = getattr(art.defences.trainer, name), getattr(art_flat, name)
    for method in {"__init__", "fit", "fit_generator"} & vars(theirs).keys():
        expected = positional(getattr(theirs, method))
        found = positional(getattr(ours, method))
        assert [key for key, _ in found[: len(expected)]] == [key for key, _ in expected]
        assert all(pair in found for pair in expected if pair[1] is not inspect.Parameter.empty)


SCRIPTS = {
    "madry": (NAMES[0], lambda classifier: (3, 48, 0.1, 0.04, 3, 0)),
    "trades": (NAMES[2], lambda classifier: (pgd(classifier), 6.0)),
    "awp": (NAMES[3], lambda classifier: (wrap(Whole(), plain_sgd), pgd(classifier), "PGD", 0.02, 6.0, 1)),
    "awp-trades": (NAMES[3], lambda classifier: (wrap(Whole(), plain_sgd), pgd(classifier), "TRADES", 0.02, 6.0, 0)),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_same_script_gives_arts_weights(few, script):
    def run(library, **settings):
        name, arguments = SCRIPTS[script]
        classifier = wrap(Whole(), plain_sgd)
        getattr(library, name)(classifier, *arguments(classifier), **settings).fit(*few, None, 48, 3)
        return flat_weights(classifier)

    close(run(art_flat, **AS_ART), run(art.defences.trainer), 2e-4)


def test_fbf_follows_arts_rates_and_gives_the_optimizer_back(few):
    def run(library, **settings):
        classifier = wrap(Whole(), plain_sgd)
        library.AdversarialTrainerFBFPyTorch(classifier, eps=0.0, **settings).fit(*few, batch_size=48, nb_epochs=5)
        return classifier

    ours = run(art_flat, **AS_ART)
    close(flat_weights(ours), flat_weights(run(art.defences.trainer)))
    assert ours.optimizer.param_groups[0]["lr"] == 0.1


def test_generators_schedulers_and_validation_by_position(digits):
    classifier = wrap(mlp(), adam)
    trainer = art_flat.AdversarialTrainerAWPPyTorch(
        classifier, None, pgd(classifier), "PGD", 0.01, 6.0, 0, verbose=False
    )
    scheduler = torch.optim.lr_scheduler.StepLR(classifier.optimizer, 1, 0.5)
    trainer.fit_generator(NumpyDataGenerator(*digits, 32), (digits[0][:99], digits[1][:99]), 2, scheduler)
    assert [record["lr"] for record in trainer.history] == [3e-3, 1.5e-3] and trainer.best.val_pgd > 0.3
    assert trainer.history[-1]["probes"][-1]["final"]


@pytest.mark.parametrize("name", NAMES[:2])
def test_arts_default_radius_is_refused_on_another_scale(name):
    with pytest.raises(InputError, match="8/255"):
        getattr(art_flat, name)(wrap(mlp()))


@pytest.mark.parametrize("norm", [np.inf, 2])
@pytest.mark.parametrize(
    "make", [pgd, lambda classifier, **settings: FastGradientMethod(classifier, eps=0.1, **settings)]
)
def test_arts_attacks_on_the_device_give_arts_examples(few, make, norm):
    classifier = wrap(mlp(), preprocessing=(0.3, 0.5))
    attack = make(classifier, norm=norm)
    ours = on_device(attack, classifier, network_of(classifier))(*map(torch.tensor, few))
    close(ours, torch.tensor(attack.generate(*few)))


def test_only_what_we_can_match_runs_on_the_device(few, monkeypatch):
    classifier = wrap(mlp())
    others = [
        pgd(classifier, **one) for one in ({"num_random_init": 2}, {"norm": 1}, {"decay": 0.5}, {"random_eps": True})
    ]
    for attack in [*others, pgd(wrap(mlp())), FastGradientMethod(classifier, minimal=True)]:
        assert on_device(attack, classifier, network_of(classifier)) is None
    monkeypatch.setattr(classifier, "loss_gradient", None)
    assert not torch.equal(trained(classifier, *few, pgd(classifier, num_random_init=1)), flat_weights(mlp()))


def test_eps_and_norm_come_from_the_attack():
    def threat(classifier, attacks):
        trainer = FastAdversarialTrainer(classifier, attacks=attacks, ratio=0.5)
        return trainer.eps, trainer.options.norm

    unit, grey = wrap(mlp()), wrap(mlp(), clip_values=(0, 255))
    assert threat(unit, [pgd(unit), FastGradientMethod(unit, eps=0.2)]) == (0.2, "inf")
    assert threat(unit, pgd(unit, norm=2, eps=0.5)) == threat(unit, torchattacks.PGDL2(unit.model, 0.5)) == (0.5, "2")
    assert threat(grey, torchattacks.FGSM(grey.model, 8 / 255)) == (pytest.approx(8), "inf")
    for attacks in (DeepFool(unit), [pgd(unit), pgd(unit, norm=2)]):
        with pytest.raises(InputError, match="Pass `eps`"):
            threat(unit, attacks)
    with pytest.raises(InputError, match="`eps` is required"):
        FastAdversarialTrainer(unit, "pgd")


def test_a_methods_settings_beside_its_name():
    assert FastAdversarialTrainer(wrap(mlp()), "pgd", steps=7, eps=0.1).attacks[0].max_iter == 7
    with pytest.raises(InputError, match="Did you mean 'steps'"):
        FastAdversarialTrainer(wrap(mlp()), "pgd", step=7, eps=0.1)
