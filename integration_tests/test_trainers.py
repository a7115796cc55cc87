"""The trainers as ART's users meet them."""

import json
import random

import numpy as np
import pytest
import torch
import torchattacks
from art.attacks import EvasionAttack
from art.attacks.evasion import FastGradientMethod
from art.data_generators import DataGenerator, NumpyDataGenerator, PyTorchDataGenerator
from art.defences.trainer import AdversarialTrainer
from support import adam, close, convnet, flat_weights, mlp, same_state, sgd, trained, trainer_for, wrap
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from art_flat import AdversarialTrainerFLAT, AdversarialTrainerHybrid, Callback, InputError, TensorBoard
from art_flat.methods import Method

IN_ORDER = {"shuffle": False}


def plain_training(model, x, y, make_optimizer=sgd, loss=None, make_scheduler=None, epochs=2):
    optimizer = make_optimizer(model.parameters())
    scheduler = make_scheduler and make_scheduler(optimizer)
    for _ in range(epochs):
        for batch, labels in zip(torch.as_tensor(x).split(32), torch.as_tensor(y).split(32), strict=True):
            optimizer.zero_grad()
            (loss or nn.CrossEntropyLoss())(model(batch), labels).backward()
            optimizer.step()
            if isinstance(scheduler, torch.optim.lr_scheduler.OneCycleLR):
                scheduler.step()
        if isinstance(scheduler, torch.optim.lr_scheduler.StepLR):
            scheduler.step()
    return flat_weights(model)


@pytest.fixture
def few(digits):
    return digits[0][:150], digits[1][:150]


@pytest.mark.parametrize("kind", [AdversarialTrainerFLAT, AdversarialTrainerHybrid])
def test_is_an_art_trainer(kind, digits):
    x, y = digits
    classifier = wrap(convnet(), adam)
    trainer = kind(classifier, eps=0.1, verbose=False, seed=0)
    assert isinstance(trainer, AdversarialTrainer) and trainer.ratio == 1
    assert trainer.fit(x[:1400], y[:1400], 32, 3, validation_data=(x[1400:], y[1400:])) is None
    assert trainer.get_classifier() is classifier
    accuracy = (trainer.predict(x[1400:]).argmax(1) == y[1400:]).mean()
    assert accuracy > 0.85 and trainer.history[-1]["val_clean"] == pytest.approx(accuracy)
    assert [record["epoch"] for record in json.loads(json.dumps(trainer.history))] == [1, 2, 3]
    for attack in trainer.attacks:
        assert isinstance(attack, EvasionAttack)
        adversarial = attack.generate(x[1400:], y[1400:])
        assert np.abs(adversarial - x[1400:]).max() == pytest.approx(0.1)
        assert (trainer.predict(adversarial).argmax(1) == y[1400:]).mean() < accuracy - 0.05


@pytest.mark.parametrize("method", ["flat", "fgsm", "pgd", "hybrid", "flat-trades"])
def test_zero_eps_is_ordinary_training(few, method):
    close(trained(wrap(convnet()), *few, method, eps=0, epochs=2, fit=IN_ORDER), plain_training(convnet(), *few), 1e-4)


def test_dropout_masks_are_shared_by_flats_three_points(few):
    trainer = trainer_for(wrap(convnet(dropout=0.5)), eps=0)
    trainer.fit(*few, 32, 1)
    assert abs(trainer.history[0]["lpr"]) < 1e-5
    assert trainer.history[0]["loss"] < 2.4


class Cycling(DataGenerator):
    def __init__(self, x, y, size=150):
        super().__init__(size, 32)
        self.x, self.y, self.at = x, y, 0

    def get_batch(self):
        rows = slice(self.at, self.at + 32)
        self.at = 0 if rows.stop >= len(self.x) else rows.stop
        return self.x[rows], np.eye(10)[self.y[rows]]


def loader(x, y):
    return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 32)


GENERATORS = {
    "numpy": lambda x, y: NumpyDataGenerator(x, y, 32, drop_remainder=False),
    "torch": lambda x, y: PyTorchDataGenerator(loader(x, y), len(x), 32),
    "custom": Cycling,
    "loader": loader,
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_fit_and_fit_generator_agree(few, kind):
    trainer = trainer_for(wrap(convnet()), "hybrid")
    trainer.fit_generator(GENERATORS[kind](*few), 2)
    assert torch.equal(
        flat_weights(trainer.get_classifier()), trained(wrap(convnet()), *few, "hybrid", epochs=2, fit=IN_ORDER)
    )


def test_a_shuffling_generator_agrees_too(few):
    trainer = trainer_for(wrap(convnet()))
    trainer.fit_generator(NumpyDataGenerator(*few, 32, drop_remainder=False, shuffle=True), 2)
    assert torch.equal(flat_weights(trainer.get_classifier()), trained(wrap(convnet()), *few, epochs=2))


def test_tensors_memory_maps_and_datasets_agree_with_arrays(few):
    x, y = few
    np.save("x.npy", x)
    expected = trained(wrap(convnet()), x, y, fit=IN_ORDER)
    dataset = TensorDataset(torch.tensor(x), torch.tensor(y))
    forms = [(torch.tensor(x), torch.tensor(y)), (np.load("x.npy", mmap_mode="r"), y.tolist()), (x.astype(float), y)]
    for inputs, labels in [*forms, (dataset, None), (Subset(dataset, range(150)), None)]:
        assert torch.equal(trained(wrap(convnet()), inputs, labels, fit=IN_ORDER), expected)


def test_one_seed_gives_the_same_weights_twice(few):
    def run(seed):
        classifier = wrap(convnet(dropout=0.2))
        torch.seed()
        trained(classifier, *few, "hybrid", epochs=5, seed=seed, augment=True, ema=0.9, guard="pgd")
        return classifier.model.state_dict()

    same_state(run(1), run(1))
    assert not torch.equal(run(1)["0.weight"], run(2)["0.weight"])


def test_nothing_else_is_changed(few):
    x, y = few[0].copy(), few[1].copy()
    classifier = wrap(convnet().eval(), adam)

    def world():
        streams = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return streams, torch.backends.cudnn.benchmark, torch.get_num_threads(), torch.is_grad_enabled()

    before = world()
    with torch.no_grad():
        trained(classifier, x, y, augment=True, guard="pgd")
    assert world() == before and np.array_equal(x, few[0]) and np.array_equal(y, few[1])
    assert not classifier.model.training and classifier.model[1].num_batches_tracked == 5
    assert all(p.is_contiguous() and p.grad is None and p.requires_grad for p in classifier.model.parameters())
    assert classifier.optimizer.param_groups[0]["fused"] is None
    classifier.fit(x, y, nb_epochs=1)


class Spy(Method):
    seen: list = []

    def loss(self, step):
        adversarial = step.attack()
        self.seen.append((adversarial - step.x).abs().flatten(1).amax(1))
        return step.train_on(adversarial)


def test_ratio_attacks_that_share_of_each_batch(few):
    trainer = trainer_for(wrap(mlp()), spy := Spy())
    trainer.ratio = 0.3
    trainer.fit(*few, 32, 1)
    assert [int((moved > 0).sum()) for moved in spy.seen] == [10, 10, 10, 10, 7]


def test_the_ramp_takes_the_first_tenth(few):
    trained(wrap(mlp()), *few, spy := Spy(), epochs=8, eps_ramp_epochs=None)
    assert [float(moved.max()) for moved in spy.seen[:6]] == pytest.approx(
        [0.025, 0.05, 0.075, 0.1, 0.1, 0.1], abs=1e-6
    )


FOREIGN = {
    "torchattacks": lambda classifier: torchattacks.FGSM(classifier.model, 0.1),
    "art": lambda classifier: FastGradientMethod(classifier, eps=0.1 * classifier.clip_values[1].item()),
}


@pytest.mark.parametrize("library", FOREIGN)
@pytest.mark.parametrize("top", [1, 255])
def test_other_libraries_attacks_train_as_ours(few, library, top):
    classifier = wrap(mlp(), clip_values=(0, top), preprocessing=(0.3 * top, 0.5 * top))
    theirs = trained(classifier, few[0] * top, few[1], FOREIGN[library](classifier), eps=0.1 * top)
    close(theirs, trained(wrap(mlp(), preprocessing=(0.3, 0.5)), *few, "fgsm"), 1e-4)


def test_the_ramp_shrinks_other_libraries_perturbations(few):
    def run(choose):
        classifier = wrap(mlp(), clip_values=(-1, 2))
        return trained(classifier, *few, choose(classifier), eps_ramp_epochs=1)

    close(run(lambda classifier: FastGradientMethod(classifier, eps=0.1)), run(lambda _: "fgsm"), 1e-4)


@pytest.mark.parametrize("library", FOREIGN)
def test_other_libraries_attacks_leave_modes_alone(few, library):
    classifier = wrap(nn.Sequential(nn.BatchNorm2d(1), convnet()))
    classifier.model[0].eval()
    trained(classifier, *few, FOREIGN[library](classifier), ratio=0.5, accumulate=2)
    assert classifier.model[0].num_batches_tracked == 0 and classifier.model[1][1].num_batches_tracked == 10


def test_attacks_take_turns_and_can_be_replaced(few):
    classifier, calls = wrap(convnet()), []

    class Counted(torchattacks.PGDL2):
        def forward(self, x, y):
            calls.append(self.eps)
            return super().forward(x, y)

    trainer = trainer_for(classifier)
    trainer.attacks = [Counted(classifier.model, 0.5, steps=1), Counted(convnet(seed=1), 0.7, steps=1)]
    trainer.fit(*few, 32, 1)
    assert calls == [0.5, 0.7, 0.5, 0.7, 0.5]


SCHEDULERS = {
    "step": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.3),
    "one-cycle": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.01], total_steps=10),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_the_users_optimizer_groups_and_scheduler(few, kind, scheduler):
    def grouped(parameters):
        first, *others = parameters
        return kind([{"params": [first], "lr": 0.004, "weight_decay": 0.1}, {"params": others}], lr=0.002)

    classifier = wrap(mlp(), grouped)
    ours = trained(
        classifier,
        *few,
        "standard",
        epochs=2,
        fit=IN_ORDER | {"scheduler": SCHEDULERS[scheduler](classifier.optimizer)},
    )
    close(ours, plain_training(mlp(), *few, grouped, make_scheduler=SCHEDULERS[scheduler]), 1e-4)


def test_existing_optimizer_state_carries_into_a_second_fit(few):
    classifier = wrap(convnet(), adam)
    for _ in range(2):
        weights = trained(classifier, *few, "standard", fit=IN_ORDER)
    close(weights, plain_training(convnet(), *few, adam), 1e-4)


class Focal(nn.Module):
    def forward(self, outputs, targets):
        likelihood = (outputs.softmax(1) * targets).sum(1)
        return -((1 - likelihood) ** 2 * likelihood.log()).mean()


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(weight=torch.linspace(0.2, 3, 10), label_smoothing=0.1),
        nn.CrossEntropyLoss(reduction="sum"),
        nn.MultiMarginLoss(),
        nn.MSELoss(),
        Focal(),
    ],
)
def test_the_users_loss(few, loss):
    x, y = few
    targets = np.eye(10, dtype=np.float32)[y] if isinstance(loss, nn.MSELoss | Focal) else y

    def slow(parameters):
        return torch.optim.SGD(parameters, 0.01)

    ours = trained(wrap(mlp(), slow, loss=loss), x, y, eps=0, epochs=2, fit=IN_ORDER)
    close(ours, plain_training(mlp(), x, targets, slow, loss))


def test_accumulation_equals_the_whole_batch(few):
    close(trained(wrap(mlp()), *few, accumulate=3), trained(wrap(mlp()), *few))


def test_a_lone_last_example_joins_the_batch_before(few):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10, bias=False), nn.BatchNorm1d(10))

    x, y = few[0][:65], few[1][:65]
    assert torch.equal(
        trained(wrap(model()), x, y, "fgsm", fit=IN_ORDER), trained(wrap(model()), loader(x, y), None, "fgsm")
    )


def test_averaging_warms_up(few):
    classifier, live = wrap(mlp()), []
    final = trained(
        classifier,
        *few,
        batch_size=150,
        epochs=12,
        ema=0.5,
        fit={"callbacks": [lambda _: live.append(flat_weights(classifier))]},
    )
    average = live[0]
    for count, weights in enumerate(live[1:], 1):
        average = weights + min(0.5, count / (9 + count)) * (average - weights)
    close(final, average)


def test_callbacks_can_stop_a_run(few):
    class Ending(Callback):
        def on_train_end(self, history):
            self.epochs = len(history)

    trained(wrap(mlp()), *few, epochs=9, fit={"callbacks": [lambda record: record["epoch"] == 2, ending := Ending()]})
    assert ending.epochs == 2


def test_tensorboard_gets_the_history(few):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = trainer_for(wrap(mlp()))
    trainer.fit(*few, 32, 2, callbacks=[TensorBoard("logs")])
    logged = [event.value for event in EventAccumulator("logs").Reload().Scalars("loss")]
    assert logged == pytest.approx([record["loss"] for record in trainer.history])


def test_the_progress_bar_shows_time_left(few, capsys):
    trained(wrap(mlp()), *few, verbose=True)
    shown = capsys.readouterr()
    assert "5/5 [00:0" in shown.err and "<00:00" in shown.err and not shown.out


def test_unknown_keywords_raise(few):
    with pytest.raises(InputError, match="Did you mean 'ema'"):
        AdversarialTrainerFLAT(wrap(mlp()), eps=0.1, emma=0.9)
    with pytest.raises(TypeError, match="epochs"):
        trainer_for(wrap(mlp())).fit_generator(Cycling(*few), epochs=3)
    with pytest.raises(InputError, match="size is None"):
        trainer_for(wrap(mlp())).fit_generator(Cycling(*few, size=None))
