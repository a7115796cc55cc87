"""The jobs that breadth.py times, each as art-flat's users and as ART's would write it.

Each runs in a process of its own, and ART's side never imports the plugin.
"""

import gc
import io
import logging
import warnings
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent
from art.data_generators import NumpyDataGenerator
from common import MODELS, build, random_data, timed
from peers import EPS, art_fit, art_trainer

import art_flat


@dataclass(frozen=True)
class Job:
    """With ``learnable`` false, labels are random and attacks soon succeed. With it true, attacks run to their end."""

    model: str
    batch_size: int
    examples: int
    epochs: int
    tests: int
    learnable: bool

    def data(self) -> dict[str, np.ndarray]:
        x, y = random_data(self.examples + self.tests, MODELS[self.model], learnable=self.learnable)
        count = self.examples
        return {"x_train": x[:count], "y_train": y[:count], "x_test": x[count:], "y_test": y[count:]}

    def classifier(self) -> Any:
        return build(self.model, MODELS[self.model])


def in_python(job: Job, call: str, ours: bool) -> float:
    """Seconds for ``fit``, ``fit_generator`` or ``evaluate``, once the imports are done and the model is built."""
    classifier, size, epochs = job.classifier(), job.batch_size, job.epochs
    x, y, x_test, _ = job.data().values()
    batches = NumpyDataGenerator(x, np.eye(10, dtype=np.float32)[y], size, shuffle=True)
    # The model's own labels make every example worth attacking, and at the tiny radius none is broken.
    own_labels = classifier.predict(x_test, size).argmax(1) if call == "evaluate" else None
    radius = EPS / 1000 if job.learnable else EPS

    plugin: Any = ours and getattr(art_flat, "evaluate" if call == "evaluate" else "FastAdversarialTrainer")

    def with_art_flat() -> None:
        if call == "evaluate":
            plugin(classifier, x_test, own_labels, eps=radius, attacks="pgd", batch_size=size)
            return
        trainer = plugin(classifier, "fast", eps=EPS)
        trainer.fit(x, y, size, epochs) if call == "fit" else trainer.fit_generator(batches, epochs)

    def with_art() -> None:
        if call == "evaluate":
            _attack(classifier, x_test, own_labels, size, radius)
        elif call == "fit":
            art_fit("fast", classifier)(x, y, size, epochs)
        else:
            art_trainer("fast", classifier, size).fit_generator(batches, epochs)

    logging.disable()
    gc.collect()
    with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return timed(with_art_flat if ours else with_art)


def fit_script(job: Job, file: str) -> None:
    """ART's counterpart of ``art-flat fit``: train, attack the test split with PGD and FGSM, and save."""
    data, classifier = np.load(file), job.classifier()
    art_fit("fast", classifier)(data["x_train"], data["y_train"], job.batch_size, job.epochs)
    x, y = data["x_test"], data["y_test"]
    _attack(classifier, x, y, job.batch_size, EPS)
    fgsm = FastGradientMethod(classifier, eps=EPS, batch_size=job.batch_size)
    classifier.predict(fgsm.generate(x, y), job.batch_size)
    classifier.save("saved", str(Path(file).parent))


def evaluate_script(job: Job, file: str) -> None:
    """ART's counterpart of ``art-flat evaluate``: load what ``fit_script`` saved, and attack it."""
    data, classifier = np.load(file), build(job.model, MODELS[job.model], optimizer=None)
    classifier.model.load_state_dict(torch.load(Path(file).with_name("saved.model"), weights_only=True))
    _attack(classifier, data["x_test"], data["y_test"], job.batch_size, EPS)


def _attack(classifier: Any, x: np.ndarray, y: Any, batch_size: int, eps: float) -> None:
    pgd = ProjectedGradientDescent(
        classifier, eps=eps, eps_step=eps / 8, max_iter=20, num_random_init=1, batch_size=batch_size, verbose=False
    )
    classifier.predict(x, batch_size)
    classifier.predict(pgd.generate(x, y), batch_size)
