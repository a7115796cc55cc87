"""We train and measure the model that the user serves, with the loss that they chose."""

import copy
from collections import namedtuple
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from art.defences.postprocessor import HighConfidence, Rounded
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from art.estimators.classification import HuggingFaceClassifierPyTorch, PyTorchClassifier
from support import Apply, adam, close, convnet, flat_weights, mlp, same_state, sgd, trained, wrap
from torch import nn
from torch.nn import functional

from art_flat import InputError, evaluate
from art_flat.methods import Method
from art_flat.overfitting import lpr

IN_ORDER = {"shuffle": False}


@pytest.fixture
def few(digits):
    return digits[0][:97], digits[1][:97]


@pytest.fixture(scope="module")
def robust(digits):
    model = convnet()
    trained(wrap(model, adam), *digits, "fgsm", epochs=2)
    return model


def measured(classifier, x, y, **options):
    report = evaluate(
        classifier, x, y, **{"eps": 0.1, "attacks": ["pgd-5"], "verbose": False, "checks": False} | options
    )
    return report.clean, report.robust


def test_a_hugging_face_processor_is_the_first_layer(few):
    def darken(pixels):
        return 1 - pixels**2

    model = nn.Sequential(convnet(), Apply(lambda logits: SimpleNamespace(logits=logits)))
    settings = {"clip_values": (0, 1), "processor": darken, "device_type": "cpu"}
    model.eval()  # ART passes an input through it while building the classifier.
    theirs = HuggingFaceClassifierPyTorch(
        model, nn.CrossEntropyLoss(), (1, 8, 8), 10, sgd(model.parameters()), **settings
    )
    plain = wrap(nn.Sequential(Apply(darken), convnet()))
    close(trained(theirs, *few), trained(plain, *few))
    assert measured(theirs, *few) == measured(plain, *few)


class Mirrored(PyTorchClassifier):
    def predict(self, x, **options):
        return super().predict(x[..., ::-1].copy(), **options)


class Doubling(nn.Sequential):
    def forward(self, x):
        return super().forward(1 - x)


SERVED_OTHERWISE = {
    "predict of its own": lambda model: Mirrored(model, nn.CrossEntropyLoss(), (1, 8, 8), 10, sgd(model.parameters())),
    "smoothing": lambda model: PyTorchRandomizedSmoothing(
        model, nn.CrossEntropyLoss(), (1, 8, 8), 10, sgd(model.parameters()), scale=0.3
    ),
    "layer by layer": lambda model: wrap(Doubling(model)),
}


@pytest.mark.parametrize("cause", SERVED_OTHERWISE)
def test_a_classifier_that_serves_something_else_is_refused(few, robust, cause):
    classifier = SERVED_OTHERWISE[cause](copy.deepcopy(robust))
    for work in (measured, trained, partial(lpr, eps=0.1)):
        with pytest.raises(InputError, match=cause):
            work(classifier, *few)
    same_state(dict(enumerate(classifier.model.state_dict().values())), dict(enumerate(robust.state_dict().values())))


def test_postprocessing_must_keep_the_class(few, robust):
    with pytest.raises(InputError, match="postprocessing defences change"):
        measured(wrap(robust, postprocessing_defences=HighConfidence(cutoff=1e6)), *few)
    assert measured(wrap(robust, postprocessing_defences=Rounded(2)), *few) == measured(wrap(robust), *few)


Outputs = namedtuple("Outputs", ["logits", "aux_logits"])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aux = convnet(), mlp()

    def forward(self, x):
        return Outputs(self.main(x), self.aux(x)) if self.training else self.main(x)


SAME_MODEL = {
    "in place": lambda net: nn.Sequential(Apply(lambda x: x.mul_(2).div_(2)), net),
    **({"scripted": torch.jit.script} if hasattr(torch.jit, "script") else {}),  # torch 2.16 has dropped it.
    "1x1 maps": lambda net: nn.Sequential(net, Apply(lambda logits: logits[:, :, None, None])),
    "squeezed": lambda net: nn.Sequential(net, Apply(torch.squeeze)),
    "dict": lambda net: nn.Sequential(net, Apply(lambda logits: {"logits": logits, "hidden": None})),
    "tuple": lambda net: nn.Sequential(net, Apply(lambda logits: (logits, logits.sum()))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", SAME_MODEL)
def test_the_form_of_a_model_changes_nothing(few, form):
    plain, dressed = wrap(convnet()), wrap(SAME_MODEL[form](convnet()))
    x = few[0].copy()
    for classifier in (plain, dressed):
        trained(classifier, x, few[1], guard="warn", eps=0.02, epochs=3)
    close(*(list(classifier.model.state_dict().values()) for classifier in (plain, dressed)), 1e-4)
    assert measured(dressed, x, few[1], batch_size=32) == measured(plain, x, few[1], batch_size=32)
    assert np.array_equal(x, few[0]) and all(parameter.requires_grad for parameter in dressed.model.parameters())


def with_auxiliary_head(outputs, target):
    if isinstance(outputs, torch.Tensor):
        return functional.cross_entropy(outputs, target)
    return functional.cross_entropy(outputs.logits, target) + 0.4 * functional.cross_entropy(outputs.aux_logits, target)


def test_a_loss_that_takes_an_auxiliary_head_trains_it_as_art_does(few):
    x, y = few[0][:32], few[1][:32]
    (theirs := wrap(TwoHeads(), loss=with_auxiliary_head)).fit(x, np.eye(10, dtype=np.float32)[y], 32, 2)
    ours = trained(wrap(TwoHeads(), loss=with_auxiliary_head), x, y, eps=0, epochs=2)
    close(ours, flat_weights(theirs), 1e-4)


class Branching(nn.Module):
    reduction = "mean"

    def forward(self, outputs, target):
        return (outputs - target).square().mean() * (2 if outputs.sum() > -1e9 else 1)


WEIGHTS = torch.linspace(0.2, 3, 10)
BY_INDEX = [
    nn.CrossEntropyLoss(ignore_index=3),
    nn.CrossEntropyLoss(WEIGHTS, ignore_index=0, label_smoothing=0.2),
    nn.CrossEntropyLoss(WEIGHTS, reduction="sum"),
    nn.NLLLoss(WEIGHTS, ignore_index=7),
    nn.MultiMarginLoss(2, 0.5, WEIGHTS),
    functional.nll_loss,
]
ONE_HOT = [
    nn.KLDivLoss(reduction="batchmean"),
    nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS.flip(0)),
    nn.MultiLabelSoftMarginLoss(WEIGHTS),
    nn.HuberLoss("sum", 0.3),
    partial(functional.cross_entropy, reduction="sum"),
    Branching(),
]


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("loss", [*BY_INDEX, *ONE_HOT], ids=lambda loss: type(loss).__name__)
def test_a_clean_step_is_torchs_own(few, loss, parts):
    x, y = (torch.tensor(part[:32]) for part in few)
    twin = mlp()
    loss(twin(x), y if loss in BY_INDEX else torch.eye(10)[y]).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    classifier = wrap(mlp(), partial(torch.optim.SGD, lr=0.1), loss=loss)
    close(trained(classifier, x, y, "standard", accumulate=parts, fit=IN_ORDER), flat_weights(twin))


ON_PROBABILITIES = [
    nn.BCELoss(),
    functional.binary_cross_entropy,
    lambda out, want: -(want * out.log() + (1 - want) * (1 - out).log()).mean(),
    nn.MSELoss(),
]


@pytest.mark.parametrize("loss", ON_PROBABILITIES)
@pytest.mark.parametrize("squash", [nn.Sigmoid(), Apply(lambda z: 1 / (1 + (-z).exp()))], ids=["sigmoid", "by hand"])
def test_a_sigmoid_output_under_any_loss(digits, loss, squash):
    x, y = digits[0][:300], digits[1][:300] % 2
    on_logits = wrap(mlp(1), adam, loss=nn.BCEWithLogitsLoss(), nb_classes=2)
    trained(on_logits, x, y, "standard", epochs=8)
    expected = measured(on_logits, x, y, eps=0.03)
    assert expected[0] > expected[1] > 0.55
    assert measured(wrap(nn.Sequential(on_logits.model, squash), loss=loss, nb_classes=2), x, y, eps=0.03) == expected
    mismatched = wrap(nn.Sequential(on_logits.model, nn.Sigmoid()), loss=nn.BCEWithLogitsLoss(), nb_classes=2)
    assert measured(mismatched, x, y, eps=0.03) == expected


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu", torch.bfloat16)])
def test_the_callers_modes_change_nothing(few, mode):
    def job(context):
        classifier = wrap(convnet())
        with context():
            flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
            found = trained(classifier, *few, guard="warn", eps=0.01, epochs=4).tolist(), measured(classifier, *few)
            signal = lpr(classifier, *few, eps=0.1).tolist()
            assert flags == (
                torch.is_grad_enabled(),
                torch.is_inference_mode_enabled(),
                torch.is_autocast_enabled("cpu"),
            )
        return found, signal

    assert job(mode) == job(nullcontext)


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda x: (x * 16).round() / 16, lambda x: (x > 0.5).float()])
def test_a_model_without_an_input_gradient_is_not_trained(few, cut):
    with pytest.raises(InputError, match="no input gradient"):
        trained(wrap(nn.Sequential(Apply(cut), convnet())), *few)


def test_a_head_that_starts_at_zero_is_no_missing_gradient(few):
    model = convnet()
    nn.init.zeros_(model[-1].weight)
    trained(wrap(model), *few)
    assert model[-1].weight.any()


@pytest.mark.parametrize(
    ("top", "settings", "threat"),
    [
        (255, {"clip_values": (0, 255)}, {"eps": 8 / 255}),
        (255, {"clip_values": None}, {"eps": 0.1}),
        (255, {"clip_values": (0, 255)}, {"eps": 0.5, "norm": 2}),
        (65535, {"clip_values": (0, 65535)}, {"eps": 4 / 255}),
        (255, {"clip_values": (0, 255), "input_shape": (64,)}, {"eps": 8 / 255}),
    ],
)
def test_a_radius_meant_for_another_scale_is_refused(few, top, settings, threat):
    classifier = wrap(mlp(), preprocessing=(0, top), **settings)
    x = np.round(few[0] * top).reshape(-1, *classifier.input_shape)
    for work in (trained, measured):
        with pytest.raises(InputError, match=f"under one grey level.*× {top}"):
            work(classifier, x, few[1], **threat)


def test_a_failure_leaves_the_model_as_it_was(few):

    def fragile(x):
        if len(x) == 32:
            raise ZeroDivisionError
        return x

    model = nn.Sequential(convnet(), Apply(fragile), nn.Dropout().eval())
    model[0][3].requires_grad_(False)

    def flags():
        layers = [(layer.training, getattr(layer, "track_running_stats", 0)) for layer in model.modules()]
        return layers, [(p.requires_grad, p.stride()) for p in model.parameters()], len(model[0][-1]._forward_hooks)

    before = flags()
    with pytest.raises(ZeroDivisionError):
        trained(wrap(model), *few, precision="bfloat16")
    assert flags() == before


def test_a_method_is_given_the_real_parameters(few):

    class Decaying(Method):
        def loss(self, step):
            return sum(parameter.square().sum() for parameter in step.net.parameters()) / 2

    shrunk = trained(wrap(mlp(), partial(torch.optim.SGD, lr=0.1)), *few, Decaying(), batch_size=97)
    close(shrunk, 0.9 * flat_weights(mlp()))
