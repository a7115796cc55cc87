"""What the guard says of the model that a run returns, and the pool on which it judges."""

import numpy as np
import pytest
import torch
from support import mlp, trainer_for, wrap
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from art_flat import InputError
from art_flat.core.criterion import Criterion
from art_flat.methods import FGSM
from art_flat.overfitting import Reading, diagnose
from art_flat.overfitting.pool import Pool
from art_flat.settings.names import class_numbers

pytestmark = pytest.mark.filterwarnings("ignore::art_flat.RobustnessWarning")
NAMES = ["normal", "refund", "fraud"]


def corners(counts):
    """Sorted by class. Each example is its class's one-hot vector."""
    y = np.repeat(range(len(counts)), counts)
    return np.eye(len(counts), dtype=np.float32)[y], y


def frozen(diagonal, bias=(0, 0, 0), weight=None):
    """A linear model that training does not move."""
    model = nn.Linear(3, 3)
    model.load_state_dict({"weight": torch.diag(torch.tensor(diagonal)), "bias": torch.tensor(bias).float()})
    loss = nn.CrossEntropyLoss(None if weight is None else torch.tensor(weight))
    return wrap(model, lambda parameters: torch.optim.SGD(parameters, 0.0), input_shape=(3,), nb_classes=3, loss=loss)


def caveats(classifier, *data, **options):
    trainer = trainer_for(classifier, options.pop("method", "fgsm"), guard="pgd", **options)
    trainer.fit(*data, batch_size=500, nb_epochs=1, class_names=NAMES)
    return {caveat.kind: caveat for caveat in trainer.caveats}


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_lost_rare_class_is_named_even_if_it_comes_last(as_loader):
    data = corners([3000, 2000, 6])
    data = [DataLoader(TensorDataset(*map(torch.tensor, data)), 500)] if as_loader else data
    assert caveats(frozen([1.0, 1.0, 1.0]), *data) == {}
    found = caveats(frozen([1.0, 1.0, -1.0]), *data)
    assert list(found) == ["lost-class"] and "class 'fraud':" in found["lost-class"]


def test_no_better_than_the_largest_class_is_judged_with_the_losss_weights():
    """Class 1 is known, but falls to the attack: 70% of the examples survive, and 80% are of the largest class."""
    x, y = corners([800, 100, 100])
    x[:200, 0] = 0.1
    model = [1.0, 0.05, 1.0]
    assert "would score 80.0%" in caveats(frozen(model), x, y)["not-robust"]
    assert caveats(frozen(model, weight=[1.0, 8.0, 8.0]), x, y) == {}


def test_the_shortest_run_is_attacked_on_enough_examples(digits):
    trainer = trainer_for(wrap(mlp()), "fgsm", guard="pgd")
    trainer.fit(*digits, len(digits[1]), 1)
    (final,) = trainer.history[0]["probes"]
    assert final["examples"] >= 256 and final["pgd"] < 0.1 and trainer.caveats[0].kind == "not-robust"


def test_no_alarm_while_the_model_is_at_chance():
    counts = (51,) * 10

    def kind(clean, fgsm, pgd, best=None):
        return diagnose(Reading(510, clean, fgsm, pgd, 2.3, counts, counts), best).kind

    assert (
        kind(0.17, 0.11, 0.05) == kind(0.12, 0.02, 0.01, Reading(510, 0.1, 0.1, 0.1, 2.3, counts, counts)) == "healthy"
    )
    assert kind(0.4, 0.3, 0.05) == "overfitting"


@pytest.mark.parametrize("seed", range(4))
def test_the_pool_follows_the_weighted_classes_in_any_order(seed):
    rng = np.random.default_rng(seed)
    counts, weights = rng.integers(1, 4000, 5), rng.uniform(0.2, 5, 5)
    y = torch.tensor(np.repeat(rng.permutation(5), counts))
    pool = Pool(Criterion(nn.CrossEntropyLoss(torch.tensor(weights)), 5, torch.device("cpu")))
    for rows in torch.arange(len(y)).split(100):
        pool.add(rows, y[rows])
    rows, labels = pool.sample(0, len(pool))
    due = y.bincount().numpy() * weights
    assert (
        torch.equal(y[rows], labels) and np.abs(labels.bincount(minlength=5).numpy() - 512 * due / due.sum()).max() < 1
    )


def test_only_the_attacking_classes_are_attacked():
    moved = []

    class Spy(FGSM):
        def loss(self, step):
            adversarial = step.attack()
            moved.append(step.y[(adversarial != step.x).any(1)].unique().tolist())
            return step.train_on(adversarial)

    x, y = corners([400, 100, 100])
    # Class 1 cannot withstand an attack, and is not asked to.
    trainer = trainer_for(frozen([1.0, 0.05, 1.0]), Spy(), guard="pgd", attacking_classes=["fraud"])
    trainer.fit(x, y, 600, 1, validation_data=(x[::2], y[::2]), class_names=NAMES)
    (record,) = trainer.history
    assert moved == [[2]] and record["val_pgd"] == record["probes"][0]["pgd"] == 1 and not trainer.caveats
    with pytest.raises(InputError, match="Unknown class 'frauds'. Did you mean 'fraud'"):
        caveats(frozen([1.0, 1.0, 1.0]), x, y, attacking_classes="frauds")


@pytest.mark.parametrize(
    ("chosen", "names", "places"),
    [
        ([" Card_Fraud", 0], ["honest", "card fraud"], [1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["1", 1], ["1", "2"], [0, 1]),
        (["1"], None, [1]),
    ],
)
def test_a_class_is_found_by_its_name_before_its_index(chosen, names, places):
    assert class_numbers(chosen, names, 2) == places


def test_classes_that_are_not_attacked_do_not_dilute_the_gap():
    assert Reading(500, 1.0, 1.0, 0.75, exempt=0.5).gap == 0.5
