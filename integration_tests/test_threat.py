"""Seeded property tests of the threat model, augmentation and splits."""

import numpy as np
import pytest
import torch
from support import close

from art_flat.core.intervals import wilson
from art_flat.core.threat import Threat
from art_flat.data.augment import Augment
from art_flat.data.examples import Examples
from art_flat.data.reading import RawData, Split
from art_flat.data.splits import complete
from art_flat.settings.radii import Limits

CPU = torch.device("cpu")


def random_case(seed, norm):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    shape = tuple(rng.integers(2, 5, rng.integers(1, 4)))
    eps = rng.uniform(0.1, 3, shape) * (rng.random(shape) > 0.3) if seed % 2 else rng.uniform(0.1, 3)
    bounds = (rng.uniform(-3, -1, shape), rng.uniform(1, 3, shape)) if seed % 3 else None
    return Threat.build(eps, norm, bounds, shape, CPU), torch.rand(20, *shape) * 2 - 1


@pytest.mark.parametrize("norm", ["inf", 2])
@pytest.mark.parametrize("seed", range(12))
def test_projection_starts_and_steps_stay_inside(seed, norm):
    threat, x = random_case(seed, norm)
    far = x + 50 * torch.randn_like(x).sign()
    assert not threat.contains(x, far).any()
    for point in (
        threat.project(x, far),
        threat.random_start(x),
        threat.clip(x + threat.ascent(torch.randn_like(x), x)),
    ):
        radii = ((point - x) / threat.eps).nan_to_num(0, posinf=9, neginf=9).flatten(1)
        assert torch.linalg.vector_norm(radii, float(norm), dim=1).max() <= 1 + 1e-5
        assert threat.contains(x, point).all()
        close(threat.project(x, point), point)


@pytest.mark.parametrize("norm", ["inf", 2])
@pytest.mark.parametrize("seed", range(6))
def test_ascent_reaches_the_dual_norm_even_for_tiny_gradients(seed, norm):
    threat, x = random_case(seed, norm)
    gradient = torch.randn_like(x)
    best = torch.linalg.vector_norm((gradient * threat.eps).flatten(1), 1 if norm == "inf" else 2, dim=1)
    close((threat.ascent(gradient * 1e-25, x) * gradient).flatten(1).sum(1), best, 1e-4)


def test_limits_give_each_column_its_own_interval():
    limits = Limits(down=[50, 0.1, 1.5], up=[0, 0.1, 2.5], relative=[False, True, False], whole=[False, False, True])
    threat, x = Threat.build(limits, "inf", None, (3,), CPU), torch.tensor([[80.0, -200.0, 4.0]])
    close(threat.box(x), (torch.tensor([[30.0, -220.0, 3.0]]), torch.tensor([[80.0, -180.0, 6.0]])))
    moves = torch.tensor([[-50, 20, 2], [0, 0, 0], [1, 0, 0], [0, 21, 0], [0, 0, 0.5], [0, 0, -2]])
    assert threat.contains(x.expand(6, 3), x + moves).tolist() == [True, True, False, False, False, False]
    many = x.expand(200, 3)
    assert threat.contains(many, threat.snap(threat.random_start(many, 2.0))).all()


def test_augmentation_gives_every_shift_and_mirror_and_nothing_else():
    torch.manual_seed(0)
    image = torch.rand(3, 6, 7)
    padded = torch.nn.functional.pad(image, [1] * 4)
    allowed = [padded[:, r : r + 6, c : c + 7] for r in range(3) for c in range(3)]
    threat = Threat.build(0.1, "inf", (0, 1), (3, 6, 7), CPU)
    found = Augment(crop=1, flip=True)(image.expand(400, -1, -1, -1), threat).unique(dim=0)
    assert torch.equal(found, torch.stack([*allowed, *(view.flip(2) for view in allowed)]).unique(dim=0))
    blanked = Augment(cutout=2)(torch.ones(50, 3, 6, 7), threat)
    assert (blanked == 0).flatten(1).sum(1).tolist() == [12] * 50


@pytest.mark.parametrize("seed", range(6))
def test_splits_are_disjoint_and_stratified(seed):
    rng = np.random.default_rng(seed)
    y = np.sort(np.concatenate([rng.choice(3, rng.integers(60, 400), p=[0.7, 0.2, 0.1]), [3]]))
    found = RawData(Split(Examples.of(np.arange(len(y))[:, None]), y), list("abcd"))
    data = complete(found, validation=500, limit=None)
    rows = [split.x[:].ravel().astype(int) for split in (data.train, data.validation, data.test)]
    assert sorted(np.concatenate(rows)) == list(range(len(y)))
    assert np.array_equal(y[rows[2]], data.test.y) and set(data.train.y) == set(y)
    assert np.abs(np.bincount(data.test.y, minlength=4) - 0.2 * np.bincount(y)).max() < 1.5
    assert np.array_equal(complete(found, validation=0, limit=30).test.x[:], data.test.x[:])
    assert set(complete(found, validation=0, limit=30).train.y) >= {0, 1}


def test_wilson_interval():
    assert wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson(0.0, 10) == pytest.approx((0.0, 0.2775), abs=1e-4)
