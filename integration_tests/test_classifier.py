"""The classifier is honoured whole, and what cannot work is refused before training."""

import numpy as np
import pytest
import torch
import torchattacks
from art.attacks.evasion import FastGradientMethod
from art.defences.preprocessor import GaussianAugmentation, LabelSmoothing, MixupPyTorch, SpatialSmoothing
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from support import Apply, adam, close, convnet, flat_weights, mlp, trained, trainer_for, wrap
from torch import nn

from art_flat import InputError, TrainingError, evaluate
from art_flat.core.attacks import slope
from art_flat.interop.classifier import network_of
from art_flat.methods import METHODS, Method


@pytest.fixture
def few(digits):
    return digits[0][:160], digits[1][:160]


def test_mean_and_std_act_as_a_first_layer(few):
    built_in = nn.Sequential(Apply(lambda x: (x - 0.3) / 0.4), convnet())
    close(trained(wrap(convnet(), preprocessing=(0.3, 0.4)), *few), trained(wrap(built_in), *few))


def test_any_range_trains_as_the_unit_one(few):
    x, y = (few[0] * 255).astype(np.uint8), few[1]
    wide = trained(wrap(mlp(), clip_values=(0, 255), preprocessing=(0, 255)), x, y, eps=25.5)
    close(wide, trained(wrap(mlp()), x / 255, y), 1e-4)


def test_without_clip_values_nothing_is_clipped(few):
    class Peek(Method):
        def loss(self, step):
            close((step.attack() - step.x).abs(), torch.full_like(step.x, 0.1))
            return step.train_on(step.x)

    assert not torch.equal(trained(wrap(mlp(), clip_values=None), *few, Peek()), flat_weights(mlp()))


def test_label_forms_agree(few):
    x, y = few
    expected = trained(wrap(mlp()), x, y)
    for labels in (np.eye(10)[y], y[:, None], y.astype(np.float32), y.astype(np.uint8)):
        assert torch.equal(trained(wrap(mlp()), x, labels), expected)
    smoothing = wrap(mlp(), loss=nn.CrossEntropyLoss(label_smoothing=0.2))
    close(trained(wrap(mlp()), x, 0.8 * np.eye(10)[y] + 0.02), trained(smoothing, x, y), 1e-4)


class Squared(PreprocessorPyTorch):
    params = []

    def __init__(self, **when):
        super().__init__(device_type="cpu", **when)

    def forward(self, x, y=None):
        return x**2, y


def test_a_torch_defence_acts_as_a_first_layer(few):
    defended = wrap(mlp(), preprocessing_defences=Squared(apply_fit=True, apply_predict=True), preprocessing=(0.2, 0.5))
    close(trained(defended, *few), trained(wrap(nn.Sequential(Apply(lambda x: (x**2 - 0.2) / 0.5), mlp())), *few))


@pytest.mark.parametrize("defence", [Squared(apply_fit=False), SpatialSmoothing(channels_first=True, apply_fit=True)])
def test_attack_gradients_are_arts_own(few, defence):
    x, y = few
    classifier = wrap(mlp(), preprocessing_defences=defence, preprocessing=(0.2, 0.5))
    ours = slope(network_of(classifier), torch.tensor(x), torch.tensor(y)).gradient / len(x)
    close(ours, torch.tensor(classifier.loss_gradient(x, np.eye(10)[y])), 1e-6)


def test_a_prediction_only_defence_stays_out_of_training_passes(few):
    defended = wrap(mlp(), preprocessing_defences=Squared(apply_fit=False))
    assert torch.equal(trained(defended, *few, "standard"), trained(wrap(mlp()), *few, "standard"))


@pytest.mark.parametrize(
    ("defence", "size", "soft"),
    [
        (MixupPyTorch(10, device_type="cpu"), 32, True),
        (GaussianAugmentation(0.05), 64, False),
        (LabelSmoothing(), 32, True),
    ],
)
def test_training_defences_shape_the_batch(few, defence, size, soft):
    seen = []

    class Peek(METHODS["flat"]):
        def loss(self, step):
            seen.append((len(step.x), bool((step.y.amax(1) < 1).any())))
            return super().loss(step)

    trained(wrap(mlp(), preprocessing_defences=defence), *few, Peek())
    assert set(seen) == {(size, soft)}


def test_frozen_layers_stay_frozen(few):
    model = convnet()
    model[0].requires_grad_(False)
    model[1].eval()
    kernel = model[0].weight.clone()
    trained(wrap(model), *few, ema=0.9, guard="pgd")
    assert torch.equal(model[0].weight, kernel) and not model[0].weight.requires_grad
    assert model[1].num_batches_tracked == 0 and not model[1].training and model.training


@pytest.mark.parametrize("method", ["flat", "flat-trades", "liet", "trades", "stable", "torchattacks"])
def test_one_logit(digits, method):
    x, y = digits[0][digits[1] < 2], digits[1][digits[1] < 2]
    classifier = wrap(mlp(1), adam, loss=nn.BCEWithLogitsLoss(), nb_classes=2)
    chosen = torchattacks.FGSM(classifier.model, 0.2) if method == "torchattacks" else method
    trainer = trainer_for(classifier, chosen, eps=0.2, guard="pgd")
    trainer.fit(x, y, 32, 12)
    assert trainer.history[0]["accuracy"] < 0.7
    assert evaluate(classifier, x, y, eps=0.2, attacks="pgd", verbose=False).robust > 0.8


def test_evaluation_sees_running_statistics_as_predict_does(few):
    model = nn.Sequential(nn.InstanceNorm2d(1, track_running_stats=True), mlp())
    with (net := network_of(classifier := wrap(model))).evaluating():
        close(net(torch.tensor(few[0])), torch.tensor(classifier.predict(few[0])))


def test_channels_last_data(few):
    def turned():
        return nn.Sequential(Apply(lambda x: x.permute(0, 3, 1, 2)), convnet())

    classifier = wrap(turned(), input_shape=(8, 8, 1), channels_first=False)
    ours = trained(classifier, few[0].transpose(0, 2, 3, 1), few[1], augment="crop+flip+cutout")
    close(ours, trained(wrap(convnet()), *few, augment="crop+flip+cutout"))


def spoilt(x, value):
    x = x.copy()
    x[-1, 0, 3, 3] = value
    return x


REFUSED = {
    "8/255": lambda x, y: trained(wrap(mlp()), x, y, eps=8),
    "covers the whole range": lambda x, y: trained(wrap(mlp(), clip_values=None), x, y, eps=0.6),
    "whole range of the data": lambda x, y: trained(wrap(mlp()), x, y, METHODS["hybrid"](pgd_eps=16)),
    "at least 0": lambda x, y: trained(wrap(mlp()), x, y, eps=-0.1),
    "broadcasts": lambda x, y: trained(wrap(mlp()), x, y, eps=[0.1, 0.2, 0.1]),
    "outside clip_values": lambda x, y: trained(wrap(mlp()), spoilt(x, 255), y),
    "inputs hold NaN": lambda x, y: trained(wrap(mlp()), spoilt(x, np.nan), y),
    "validation_data: .*NaN": lambda x, y: trained(wrap(mlp()), x, y, fit={"validation_data": (spoilt(x, np.inf), y)}),
    "from 1 to 10": lambda x, y: trained(wrap(mlp()), x, y + 1),
    "sum to 1": lambda x, y: trained(wrap(mlp()), x, 2 * np.eye(10)[y]),
    "160 inputs but 5 labels": lambda x, y: trained(wrap(mlp()), x, y[:5]),
    "no examples": lambda x, y: trained(wrap(mlp()), x[:0], y[:0]),
    "Transpose": lambda x, y: trained(wrap(mlp()), x.transpose(0, 2, 3, 1), y),
    "(?s)2 problems.*clip_values.*Labels": lambda x, y: trained(wrap(mlp()), x * 255, y - 1),
    "no optimizer": lambda x, y: trained(wrap(mlp(), None), x, y),
    "no trainable parameter": lambda x, y: trained(wrap(mlp(), lambda _: adam(mlp().parameters())), x, y),
    "LBFGS": lambda x, y: trained(wrap(mlp(), torch.optim.LBFGS), x, y),
    "there are 10 classes": lambda x, y: trained(wrap(mlp(7)), x, y),
    "needs BCEWithLogitsLoss": lambda x, y: trained(wrap(mlp(1), nb_classes=2), x, y % 2),
    "fails on the model's outputs": lambda x, y: trained(wrap(mlp(), loss=lambda out, want: out @ want), x, y),
    "PyTorchClassifier, not Sequential": lambda x, y: trainer_for(mlp()),
    "targeted": lambda x, y: trainer_for(c := wrap(mlp()), FastGradientMethod(c, targeted=True)),
    "mean 16/255": lambda x, y: trainer_for(c := wrap(mlp()), FastGradientMethod(c, eps=16)),
    "mean 4/255": lambda x, y: trainer_for(
        c := wrap(mlp(), clip_values=(0, 255)), torchattacks.FGSM(c.model, 4), eps=4
    ),
    "finite clip_values": lambda x, y: trainer_for(c := wrap(mlp(), clip_values=None), torchattacks.FGSM(c.model)),
    "classifier.optimizer": lambda x, y: trained(
        wrap(mlp()), x, y, fit={"scheduler": torch.optim.lr_scheduler.StepLR(adam(mlp().parameters()), 1)}
    ),
    "this run takes 5": lambda x, y: trained(
        c := wrap(mlp()), x, y, fit={"scheduler": torch.optim.lr_scheduler.OneCycleLR(c.optimizer, 0.1, 3)}
    ),
    "ratio": lambda x, y: trainer_for(wrap(mlp()), ratio=0),
    "needs images": lambda x, y: trained(wrap(mlp(), input_shape=(64,)), x.reshape(-1, 64), y, augment=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_before_training(few, message, monkeypatch):
    monkeypatch.setattr("art_flat.engine.loop.Loop.run", lambda _: pytest.fail("training began"))
    with pytest.raises(InputError, match=message):
        REFUSED[message](*few)


def test_running_out_of_memory_suggests_a_batch_size(few):
    def hungry(x):
        if len(x) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    with pytest.raises(TrainingError, match="Try batch size 16.*accumulate=2"):
        trained(wrap(nn.Sequential(Apply(hungry), mlp())), *few, "fgsm")
    close(
        trained(wrap(nn.Sequential(Apply(hungry), mlp())), *few, "fgsm", accumulate=2),
        trained(wrap(mlp()), *few, "fgsm"),
    )
