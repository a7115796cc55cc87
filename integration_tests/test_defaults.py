"""The default recipes train on data at every extreme."""

import numpy as np
import pytest

from art_flat import runs


def images(count, margin, seed):
    """Noise, with each class brighter in its own quarter by ``margin``."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 4
    quarters = np.eye(4).reshape(4, 1, 2, 2).repeat(7, 2).repeat(7, 3)
    return (255 * ((1 - margin) * rng.random((count, 3, 14, 14)) + margin * quarters[y])).astype(np.uint8), y


def fitted(x, y, **settings):
    np.savez("data.npz", x=x, y=y)
    run = runs.fit(data="data.npz", out="run", verbose=False, extras=False, epochs=10, validation=0, **settings)
    guesses = run.classifier.predict(run.data.test.x[:]).argmax(1)
    return run, [record["loss"] for record in run.history], (guesses == run.data.test.y).mean()


GPU_RECIPE = {"recipe": "images", "model_settings": {"width": 8}}


@pytest.mark.parametrize(
    ("count", "margin", "settings"),
    [(200, 0.5, {}), (120, 0.98, {"seed": 1}), (48, 0.6, {}), (300, 0.6, {"model": "cnn"}), (300, 0.6, GPU_RECIPE)],
    ids=["easy", "huge margin", "tiny", "small cnn", "GPU recipe"],
)
def test_learnable_images_are_learnt_without_a_spike(count, margin, settings):
    run, losses, accuracy = fitted(*images(count, margin, count), **settings)
    assert accuracy > 0.95 and not run.warnings
    assert max(losses[3:]) < losses[0] and losses[-1] < losses[0] / 4


@pytest.mark.filterwarnings("ignore::art_flat.RobustnessWarning")
def test_hopeless_images_end_finite_and_near_chance():
    _, losses, accuracy = fitted(*images(200, 0.0, 0))
    assert max(losses) < 2 * np.log(4) and accuracy < 0.45


@pytest.mark.parametrize("margin", [3, 1e6])
def test_learnable_tables_are_learnt(margin):
    y = np.arange(120) % 2
    run, losses, accuracy = fitted(np.random.default_rng(0).normal(size=(120, 6)) + margin * y[:, None], y)
    assert accuracy == 1 and not run.warnings and max(losses[1:]) < losses[0]
