"""The GPU path, as far as a CPU can show it. test_cuda.py has the rest."""

import numpy as np
import pytest
import torch
import torchattacks
from replay import tensors
from support import adam, cli, close, convnet, events, flat_weights, mlp, sgd, trained, trainer_for, wrap
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from art_flat import Guard, Muon
from art_flat.core.attacks import slope
from art_flat.core.criterion import Criterion
from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.data.augment import Augment
from art_flat.data.sources import Batch
from art_flat.engine.average import Average
from art_flat.engine.batch_loss import BatchLoss, Task
from art_flat.engine.stepper import Stepper
from art_flat.engine.updates import Updater
from art_flat.interop.classifier import network_of
from art_flat.methods import METHODS, Clock, Method
from art_flat.runs import RunFolder


@pytest.fixture
def few(digits):
    return digits[0][:150], digits[1][:150]


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        assert all(tensor.is_meta for tensor in tensors((args, kwargs))), f"{kernel} takes a tensor from the host"
        return kernel(*args, **(kwargs or {}))


@pytest.mark.parametrize("norm", ["inf", "2"])
@pytest.mark.parametrize("name", METHODS)
def test_no_step_reads_a_value_back(name, norm):
    """Tensors on the meta device have no values, so any read raises."""
    device = torch.device("meta")
    model, method = (
        convnet(dropout=0.1).to(device),
        METHODS[name](**{"steps": 2} if "steps" in METHODS[name].model_fields else {}),
    )
    net = Network(model, Criterion(nn.CrossEntropyLoss(weight=torch.ones(10)), 10, device), device)
    threat = Threat(
        torch.empty((), device=device), norm, torch.empty((), device=device), torch.empty((), device=device)
    )
    x, y = torch.empty(8, 1, 8, 8, device=device), torch.empty(8, dtype=torch.long, device=device)
    augment = Augment(crop=1, flip=True, cutout=2)
    losses = BatchLoss(net, threat, method.initial_state(net, x), 0.5, torch.empty(10, dtype=torch.bool, device=device))
    updater = Updater(Muon(model.parameters()), device, clip_norm=None)
    stepper = Stepper(losses, updater, transforms=[lambda x, y: (augment(x, threat), y)])
    average, rng = Average(model, 0.9), np.random.default_rng(0)
    plans = {plan.variant: plan for plan in (method.plan(Clock(batch, 0.5, rng, 0.5)) for batch in range(20))}
    with NoHostTensors():
        for plan in plans.values():
            losses.set_knobs(plan.knobs, 0.5)
            stepper.backward(Task(method, plan.variant), Batch(x, y))
            updater.step()
            average.update()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", METHODS)
def test_replayed_steps_equal_eager_ones(few, recorder, name):
    """With a ramp, a one-cycle schedule, augmentation, dropout, averaging and a ragged last batch."""

    def run(**options):
        classifier = wrap(convnet(dropout=0.1), adam if len(name) % 2 else sgd)
        cycle = torch.optim.lr_scheduler.OneCycleLR(classifier.optimizer, 0.01, total_steps=25)
        settings = {key: 2 for key in ("steps", "replays", "m") if key in METHODS[name].model_fields}
        trainer = trainer_for(
            classifier, METHODS[name](**settings), eps_ramp_epochs=4, augment=True, ema=0.9, ratio=0.8, **options
        )
        trainer.fit(*few, 32, 5, scheduler=cycle)
        return classifier.model.state_dict(), [record["loss"] for record in trainer.history]

    close(run(), run(cuda_graphs=False), 1e-6)
    assert recorder.replays >= 10


def test_a_torchattacks_attack_is_replayed_too(few, recorder):
    def run(**options):
        classifier = wrap(convnet())
        return trained(
            classifier, *few, torchattacks.PGD(classifier.model, 0.1, steps=2), epochs=3, eps_ramp_epochs=2, **options
        )

    close(run(), run(cuda_graphs=False), 1e-6)
    assert recorder.replays == 9


def test_the_guard_keeps_the_graph_path(digits, recorder):
    def run(**options):
        trainer = trainer_for(wrap(convnet(), adam), "fgsm", guard=Guard(tolerance=0, steps=2), eps=0.2, **options)
        trainer.fit(digits[0][:640], digits[1][:640], 16, 4)
        assert "alarm" in events(trainer)
        return flat_weights(trainer.get_classifier())

    close(run(), run(cuda_graphs=False), 1e-6)
    assert (recorder.captures, recorder.replays) == (2, 160 - 6)


def test_layers_frozen_by_a_callback_stop_training(few, recorder):
    model, frozen = mlp(), []

    def freeze(record):
        if record["epoch"] == 2:
            frozen.append(model[1].requires_grad_(False).weight.clone())

    trained(wrap(model), *few, epochs=4, fit={"callbacks": [freeze]})
    assert torch.equal(model[1].weight, frozen[0]) and recorder.captures == 2


def test_a_step_that_reads_back_runs_eagerly_and_says_so_once(few, recorder, caplog):
    class Reader(Method):
        def loss(self, step):
            return step.train_on(step.attack() if step.x.mean() > 0.3 else step.x)

    assert torch.equal(
        trained(wrap(mlp()), *few, Reader(), epochs=5),
        trained(wrap(mlp()), *few, Reader(), epochs=5, cuda_graphs=False),
    )
    assert recorder.captures == 0 and caplog.text.count("runs eagerly") == 1


def test_resident_data_gives_the_same_batches(few, monkeypatch):
    expected = trained(wrap(mlp()), *few)
    monkeypatch.setattr("art_flat.runtime.hardware.Hardware.keeps_resident", lambda self, size: True)
    assert torch.equal(trained(wrap(mlp()), *few), expected)


@pytest.mark.parametrize("optimizer", [sgd, adam, Muon], ids=["sgd", "adamw", "muon"])
@pytest.mark.parametrize("name", ["flat", "yopo", "liet"])
def test_float16_follows_float32(few, name, optimizer):
    def update(precision):
        classifier = wrap(convnet(), optimizer)
        return trained(classifier, few[0][:64], few[1][:64], name, precision=precision) - flat_weights(convnet())

    half, full = update("float16"), update("float32")
    assert not torch.equal(half, full) and (half - full).norm() < 0.2 * full.norm()


def test_float16_attack_gradients_do_not_underflow(digits):
    model = mlp()
    with torch.no_grad():
        model[3].bias[0] = 25
    net, x, y = network_of(wrap(model)), torch.tensor(digits[0][:20]), torch.zeros(20, dtype=torch.long)
    with net.evaluating():
        exact = slope(net, x, y).gradient
        with net.accelerated(x, torch.float16):
            half = slope(net, x, y).gradient
    assert exact.abs().max() < 1e-9 and (half - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("optimizer", [sgd, adam, Muon], ids=["sgd", "adamw", "muon"])
def test_an_overflowed_first_step_is_skipped(optimizer):
    def run(factors):
        model = convnet(norm=False)
        updater = Updater(optimizer(model.parameters()), torch.device("cpu"), clip_norm=None)
        with updater.engaged(scale_loss=True):
            for factor in factors:
                model.zero_grad()
                updater.backward(model(torch.ones(2, 1, 8, 8)).square().mean() * factor, 1.0)
                updater.step()
        return flat_weights(model)

    close(run([float("inf"), 1.0, 1.0]), run([1.0, 1.0]))


def test_a_model_that_uses_view_trains_without_channels_last(few):
    class Viewing(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    model = convnet()
    model[5] = Viewing()
    close(trained(wrap(model), *few), trained(wrap(convnet()), *few), 1e-4)


@pytest.mark.parametrize(("channels", "channels_last"), [(4, False), (12, False), (16, True)])
def test_a_narrow_strided_shortcut_gets_its_true_gradient(channels, channels_last):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(channels, 8, 1, 2), nn.Flatten(), nn.Linear(512, 10))
    x = torch.rand(32, channels, 16, 16)
    (expected,) = torch.autograd.grad(model(x).square().mean(), model[0].weight)
    net = network_of(wrap(model, input_shape=x.shape[1:]))
    assert (net.fastest(x, torch.float32).layout == torch.channels_last) == channels_last
    with net.accelerated(x, torch.float32):
        close(torch.autograd.grad(net(x).square().mean(), model[0].weight)[0], expected)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_compiled_model_trains_the_same(few, monkeypatch, precision):
    compile_, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda model, **options: compile_(model, backend=backend, **options))
    options = {"epochs": 2, "guard": "pgd", "precision": precision}
    compiled, eager = (trained(wrap(convnet()), *few, compile=choice, **options) for choice in (True, False))
    assert (compiled - eager).norm() < (1e-3 if precision == "float32" else 0.1) * (
        eager - flat_weights(convnet())
    ).norm()
    assert len(graphs) == 2  # The attack's pass and the training pass; not probes, nor the ragged batch.


def test_compilation_is_reported_for_the_epoch_that_paid_for_it(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    assert "s of it compiling" in cli("fit", "--epochs", 2, "--set", "compile=true", "--out", "run").stdout
    first, second = RunFolder.open("run").history()
    assert 0 < first["compile_seconds"] <= first["seconds"] and "compile_seconds" not in second


def test_a_failed_compilation_falls_back(few, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda model, **options: lambda x: 1 / 0)
    assert torch.equal(trained(wrap(mlp()), *few, compile=True), trained(wrap(mlp()), *few))
    assert "runs uncompiled" in caplog.text
