"""Hooks, schedulers, validation and the other ways to steer a run."""

import copy

import numpy as np
import pytest
import torch
from support import close, convnet, flat_weights, mlp, same_state, trained, trainer_for, wrap
from torch import nn
from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, LambdaLR, MultiStepLR, ReduceLROnPlateau
from torchvision.transforms import v2

from art_flat import Callback, InputError
from art_flat.engine.compiling import repays_compiling
from art_flat.methods import FGSM, FLATTRADES, PGD
from art_flat.recipes import read_recipe
from art_flat.runtime.old_packages import import_timm


def timm_scheduler(*arguments, **settings):
    import_timm()
    from timm.scheduler import CosineLRScheduler

    return CosineLRScheduler(*arguments, **settings)


@pytest.fixture
def few(digits):
    return digits[0][:160], digits[1][:160]


def hook(name, function):
    return type("Hook", (Callback,), {name: lambda self, step: function(step)})()


def test_step_hooks_see_true_gradients_and_may_change_them(few):
    def run(precision):
        seen = []
        hooks = [
            hook("on_step_begin", lambda step: seen.append(("begin", step.step, step.epoch))),
            hook("on_after_backward", lambda step: seen.append(float(step.model[3].weight.grad.norm()))),
            hook("on_after_backward", lambda step: setattr(step.model[1].weight, "grad", None)),
            hook("on_step_end", lambda step: seen.append(float(step.metrics["loss"])) or step.step == 7),
        ]
        trainer = trainer_for(wrap(mlp()), precision=precision, clip_norm=1e-3)
        trainer.fit(*few, 32, 3, callbacks=hooks)
        assert torch.equal(trainer.classifier.model[1].weight, mlp()[1].weight)
        assert [record["step"] for record in trainer.history] == [5, 7]
        assert np.mean(seen[2:15:3]) == pytest.approx(trainer.history[0]["loss"])
        return seen

    seen = run("float32")
    assert seen[::3] == [("begin", step, 1 + (step > 5)) for step in range(1, 8)]
    assert run("float16")[1::3] == pytest.approx(seen[1::3], rel=0.02)


@pytest.mark.parametrize("when", ["on_epoch_end", "on_step_begin", "on_after_backward"])
@pytest.mark.parametrize(("layer", "name", "value"), [(6, "p", 0.5), (1, "momentum", 0.9)])
def test_a_changed_layer_setting_reaches_the_graphs(few, recorder, when, layer, name, value):
    def run(**options):
        model = convnet()

        def change(told):
            if (told["epoch"] if when == "on_epoch_end" else told.epoch) == 2:
                setattr(model[layer], name, value)

        trainer = trainer_for(wrap(model), eps=0, **options)
        trainer.fit(*few, 32, 4, callbacks=[hook(when, change)])
        assert abs(trainer.history[-1]["lpr"]) < 1e-5  # FLAT's three points share the new dropout masks.
        return model.state_dict()

    close(run(), run(cuda_graphs=False), 1e-6)
    assert recorder.captures == 2


def rates_of(few, make_scheduler, epochs=4, **fit):
    classifier, rates = wrap(mlp(), lambda parameters: torch.optim.SGD(parameters, 0.1)), []
    watch = hook("on_step_begin", lambda step: rates.append(step.optimizer.param_groups[0]["lr"] / 0.1))
    fit |= {"scheduler": make_scheduler(classifier.optimizer), "callbacks": [watch]}
    trained(classifier, *few, "standard", batch_size=8, epochs=epochs, fit=fit)
    return rates


@pytest.mark.parametrize("by_epoch", [False, True])
def test_timms_schedulers(few, by_epoch):
    counts, length = (np.arange(80) // 20, 4) if by_epoch else (np.arange(80), 80)
    rates = rates_of(few, lambda optimizer: timm_scheduler(optimizer, length, t_in_epochs=by_epoch))
    assert rates == pytest.approx((1 + np.cos(np.pi * counts / length)) / 2)


def test_a_plateau_in_max_mode_follows_accuracy(few):
    assert set(rates_of(few, lambda optimizer: ReduceLROnPlateau(optimizer, "max", patience=0), epochs=3)) == {1.0}


@pytest.mark.parametrize(
    ("curve", "interval", "says_so"),
    [
        (lambda count: min(count / 8, (80 - count) / 72), "step", True),
        (lambda count: min(1.0, (count + 1) / 30), "step", True),
        (lambda count: 0.1 ** (count >= 60), "step", True),
        (lambda count: 1 - count / 4, "epoch", False),
        ([1.0, 0.9, 0.8, 0.7, 0.6].__getitem__, "epoch", False),
        (lambda count: 0.9**count, "epoch", True),
    ],
)
def test_a_lambda_schedule_is_never_misread_in_silence(few, caplog, curve, interval, says_so):
    expected = [curve(step if interval == "step" else step // 20) for step in range(80)]
    assert rates_of(few, lambda optimizer: LambdaLR(optimizer, curve)) == pytest.approx(expected)
    assert ("scheduler_interval" in caplog.text) == says_so


def test_a_cosine_as_long_as_the_runs_steps_counts_steps(few):
    assert rates_of(few, lambda optimizer: CosineAnnealingLR(optimizer, 80))[40] == pytest.approx(0.5)


def test_milestones_far_beyond_the_last_epoch_are_pointed_out(few, caplog):
    rates_of(few, lambda optimizer: MultiStepLR(optimizer, [2, 3]))
    assert "scheduler_interval" not in caplog.text
    rates_of(few, lambda optimizer: ChainedScheduler([MultiStepLR(optimizer, [40, 60])]))
    assert "scheduler_interval" in caplog.text


def test_validation_every_few_epochs_keeps_the_best_weights(few):
    def sitting():
        model, states = convnet(), {}

        def spoil(record):
            states[record["epoch"]] = copy.deepcopy(model.state_dict())
            if record["epoch"] == 4:
                model[7].weight.data.neg_()

        trainer = trainer_for(wrap(model), "fgsm", eps=0.02)
        trainer.fit(*few, 32, 5, validation_data=few, validate_every=2, callbacks=[spoil], checkpoint_dir="run")
        return trainer, states

    trainer, states = sitting()
    scores = {record["epoch"]: record["val_pgd"] for record in trainer.history if "val_pgd" in record}
    assert list(scores) == [2, 4, 5] and trainer.best[:2] == (4, max(scores.values()))
    same_state(trainer.best.state_dict, states[4])
    same_state(sitting()[0].best.state_dict, states[4])


def test_validation_beyond_the_attacked_sample_is_exact(digits):
    trainer = trainer_for(wrap(mlp()), "standard")
    trainer.fit(*digits, 256, 1, validation_data=digits)
    outputs, y = torch.tensor(trainer.predict(digits[0])), torch.tensor(digits[1])
    expected = [float(nn.functional.cross_entropy(outputs, y)), float((outputs.argmax(1) == y).float().mean())]
    assert [trainer.history[0][name] for name in ("val_loss", "val_clean")] == pytest.approx(expected, rel=1e-5)


def test_clip_norm_bounds_the_update(few):
    def update(**options):
        classifier = wrap(mlp(), lambda parameters: torch.optim.SGD(parameters, 1.0))
        return trained(classifier, *few, "fgsm", batch_size=160, **options) - flat_weights(mlp())

    free = update()
    close(update(clip_norm=0.01), 0.01 * free / free.norm(), 1e-6)
    close(update(clip_norm=1e3), free)


def test_a_v2_transform_and_extra_data_reach_each_batch(few, recorder):
    seen, flipped = [], torch.tensor(few[0]).flip(3)

    class Spy(FGSM):
        def loss(self, step):
            seen.append((step.x.clone(), step.y.clone()))
            return super().loss(step)

    extra = {"extra_data": (np.full((50, 1, 8, 8), 0.5, np.float32), np.full(50, 3)), "extra_share": 0.25}
    trained(wrap(mlp()), *few, Spy(), augment=v2.RandomHorizontalFlip(1.0), cuda_graphs=False, fit=extra)
    for x, y in seen:
        grey = (x == 0.5).flatten(1).all(1)
        assert y[grey].tolist() == [3] * 8 and all((flipped == image).flatten(1).all(1).any() for image in x[~grey])
    mixing = {"augment": v2.MixUp(num_classes=10), "epochs": 2}
    close(trained(wrap(mlp()), *few, **mixing), trained(wrap(mlp()), *few, cuda_graphs=False, **mixing), 1e-6)
    assert len(seen) == 5 and recorder.replays


@pytest.mark.parametrize(("seconds", "compiles"), [(1.0, False), (1000.0, True)])
def test_a_gpu_run_compiles_once_that_would_repay(few, monkeypatch, seconds, compiles):
    compiled_after, epochs = [], []
    monkeypatch.setattr("art_flat.runtime.hardware.Hardware.gains_from_compiling", True)
    monkeypatch.setattr(torch, "compile", lambda model, **options: compiled_after.append(len(epochs)) or model)
    trained(
        wrap(mlp()), *few, epochs=4, fit={"callbacks": [lambda record: epochs.append(record.update(seconds=seconds))]}
    )
    assert compiled_after == [2] * compiles


def test_which_runs_repay_compiling():
    def repays(name):
        recipe = read_recipe(name)
        return repays_compiling(FLATTRADES(), recipe["batch_size"], 2.6 * (recipe["epochs"] - 2))

    assert [repays(name) for name in ("cifar10-quick", "cifar10", "cifar10-best")] == [False, True, True]
    assert repays_compiling(PGD(), 128, 100) and not repays_compiling(FGSM(), 128, 100)


def test_a_failure_leaves_every_flag_as_it_was(few):
    classifier = wrap(convnet())
    classifier.model[1].eval()
    classifier.model[0].requires_grad_(False)

    def flags():
        layers = [(layer.training, getattr(layer, "track_running_stats", None)) for layer in classifier.model.modules()]
        weights = [(weight.requires_grad, weight.stride(), weight.grad) for weight in classifier.model.parameters()]
        return layers, weights, classifier.optimizer.state_dict()["param_groups"]

    class Failing(FGSM):
        def loss(self, step):
            return step.attack(objective=lambda outputs, y: 1 / 0)

    before = flags()
    with pytest.raises(ZeroDivisionError):
        trained(classifier, *few, Failing(), precision="float16")
    assert flags() == before


@pytest.mark.parametrize("size", [{"batch_size": 10**9}, {"epochs": 10**9}])
def test_absurd_sizes_are_refused(few, size):
    with pytest.raises(InputError, match="less than or equal"):
        trained(wrap(mlp()), *few, **size)
