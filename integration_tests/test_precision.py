"""When bfloat16 is chosen on a CPU, and what stays in float32."""

import pytest
import torch
from support import convnet, flat_weights, mlp, trained, wrap
from torch import nn

from art_flat import evaluate
from art_flat.core.attacks import slope
from art_flat.core.precision import dtype_for
from art_flat.interop.classifier import network_of
from art_flat.methods import Method
from art_flat.runtime.hardware import Hardware
from art_flat.runtime.internals import KernelMode


def wide():
    torch.manual_seed(0)
    return nn.Sequential(mlp(1500, width=1500), nn.ReLU(), nn.Linear(1500, 10))


@pytest.fixture
def vector_units(monkeypatch):
    monkeypatch.setattr(Hardware, "native_bfloat16", True)


@pytest.mark.parametrize(
    ("native", "model", "expected"),
    [(True, wide, torch.bfloat16), (True, convnet, torch.float32), (False, wide, torch.float32)],
)
def test_auto_follows_the_hardware_and_the_model(monkeypatch, native, model, expected):
    monkeypatch.setattr(Hardware, "native_bfloat16", native)
    net, x = network_of(wrap(model())), torch.rand(3, 1, 8, 8)
    assert (dtype_for("auto", net, x), dtype_for("float32", net, x)) == (expected, torch.float32)


def test_only_the_layers_work_in_bfloat16(digits, vector_units):
    model, layers, others = wide(), set(), set()
    model[1].register_forward_hook(lambda layer, inputs, output: layers.add(output.dtype))

    class Peek(Method):
        def loss(self, step):
            layers.clear()
            outputs = step.net(adversarial := step.attack())
            assert layers == {torch.bfloat16} and not torch.equal(outputs, outputs.bfloat16().float())
            others.update(value.dtype for value in (adversarial, step.start.gradient, outputs, step.losses(outputs)))
            return step.losses(outputs).mean()

    trained(wrap(model), digits[0][:32], digits[1][:32], Peek())
    assert others == {torch.float32} and flat_weights(model).dtype == torch.float32
    report = evaluate(wrap(model), digits[0][:8], digits[1][:8], eps=0.1, attacks=["fgsm"], checks=False, verbose=False)
    assert report.settings["precision"] == "bfloat16"


@pytest.mark.parametrize("model", [wide, convnet])
def test_repeated_passes_round_the_weights_once_and_give_the_same_bits(model):
    class Roundings(KernelMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten._to_copy.default and args[0].shape == weight.shape
            return func(*args, **(kwargs or {}))

    net, x, y = network_of(wrap(model())), torch.rand(3, 1, 8, 8), torch.arange(3)
    weight = next(net.parameters())
    with net.running(net.fastest(x, torch.bfloat16)):
        for _ in range(2):  # The second block must see the changed weights.
            expected = slope(net, x, y).gradient
            with net.repeating(), Roundings() as roundings:
                assert all(torch.equal(slope(net, x, y).gradient, expected) for _ in range(3))
            assert roundings.count == 1
            weight.data.mul_(2)


@pytest.mark.parametrize(("length", "plain"), [(16, True), (400, False)])
def test_short_sequences_use_plain_attention(length, plain):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(8 * length, 10))
    net, x, y = network_of(wrap(model, input_shape=(length, 8))), torch.rand(2, length, 8), torch.arange(2)
    exact, chosen = slope(net, x, y).gradient, net.fastest(x, torch.bfloat16)
    with net.running(chosen):
        assert (slope(net, x, y).gradient - exact).norm() < 0.05 * exact.norm()
    assert chosen.plain_attention == plain
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
