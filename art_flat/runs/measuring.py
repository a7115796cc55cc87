"""Putting a run's threat model to a classifier: the figures, the curve over radii and the diagnostics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from art.estimators.classification import PyTorchClassifier

from art_flat.data.named import known_name
from art_flat.data.overlap import HeldOut
from art_flat.data.reading import Split
from art_flat.errors import Caveat, InputError
from art_flat.evaluation import DEFAULT_ATTACKS, TRIAGE_PASSES
from art_flat.evaluation.evaluate import evaluate, sweep
from art_flat.evaluation.result import Report
from art_flat.report.geometry import EXAMPLE_ARRAYS, diagnostics
from art_flat.report.outcome import SCALES, leading_figures
from art_flat.runs.config import Config
from art_flat.runs.metadata import Metadata
from art_flat.runtime.weights import is_small
from art_flat.settings.names import class_numbers
from art_flat.settings.radii import Limits

FINAL_ATTACKS = ("fgsm", "pgd", *DEFAULT_ATTACKS)
_FINAL_PASSES = 2 + 40 + TRIAGE_PASSES


@dataclass(frozen=True)
class Evaluator:
    """Evaluates one classifier, whose weights may change between calls, under a run's settings."""

    classifier: PyTorchClassifier
    config: Config
    metadata: Metadata
    verbose: bool

    @property
    def keywords(self) -> dict[str, Any]:
        """What every evaluation of the run is given."""
        return {
            "norm": self.config.norm,
            "attacking_classes": attacking_numbers(self.config, self.metadata),
            "class_names": self.metadata.classes,
            "verbose": self.verbose,
        }

    def report(
        self,
        test: HeldOut,
        examples: int | None,
        attacks: Sequence[str],
        caveats: Sequence[Caveat] = (),
        checkpoint: Path | None = None,
    ) -> Report:
        report = evaluate(
            self.classifier,
            *test.split.sample(examples),
            eps=self.metadata.eps,
            eps_label=as_typed(self.config.eps),
            attacks=attacks,
            caveats=list(dict.fromkeys([*caveats, *test.caveats])),
            left_out=test.left_out,
            checkpoint=checkpoint,
            **self.keywords,
        )
        return out_of(report, test)

    def quick(self, split: Split) -> Report:
        """Good enough to rank weights, and not to quote."""
        keywords: dict[str, Any] = self.keywords | {"verbose": False}
        return evaluate(self.classifier, *split, eps=self.metadata.eps, attacks=["pgd-10"], checks=False, **keywords)

    def curve(self, split: Split) -> list[float] | None:
        """The leading accuracy at each of ``SCALES``; None if some of those radii make no sense for the data."""
        radii = [_scaled(self.metadata.eps, scale) for scale in SCALES[1:]]
        try:
            reports = sweep(self.classifier, *split, eps=radii, checks=False, **self.keywords)
        except InputError:
            return None
        return [leading_figures(reports[0])[0], *(leading_figures(report)[1] for report in reports)]

    def curve_examples(self, report: Report) -> int:
        """A curve costs a few evaluations, so it takes a part of their examples, unless some class needs them all."""
        least = 1000 if is_small(self.classifier.model) else 100
        return report.examples if report.imbalanced else min(report.examples, max(least, report.examples // 4))

    def diagnostics(self, split: Split) -> dict[str, np.ndarray]:
        attacking = attacking_numbers(self.config, self.metadata)
        if attacking and np.isin(split.y, attacking).any():
            split = split.subset(np.isin(split.y, attacking))
        found = diagnostics(self.classifier, *split.sample(64), eps=self.metadata.eps, norm=self.config.norm)
        hidden = () if may_show_examples(self.config) else EXAMPLE_ARRAYS
        return {name: values for name, values in found.items() if name not in hidden}

    def final_examples(self, test: Split) -> int:
        """As many test examples as a fifth of the training's passes would pay for, and enough to judge each class."""
        steps = max((attack.steps for attack in self.config.build_method().attacks()), default=0)
        training = self.config.epochs * self.metadata.train_examples * (3 + 2 * steps)
        least = 1000 if is_small(self.classifier.model) else 500
        counts = np.unique(test.y, return_counts=True)[1]
        if counts.max() > 2 * counts.min():
            least = int(np.clip(200 * counts.sum() / counts.min(), least, 10 * least))
        examples = max(least, round(training // 5 // _FINAL_PASSES, -2))
        return examples if examples < 0.75 * len(test.y) else len(test.y)


def out_of(report: Report, test: HeldOut) -> Report:
    """The report, knowing how large a test set its examples were drawn from."""
    return replace(report, settings=report.settings | {"test_examples": len(test.split.y)})


def attacking_numbers(config: Config, metadata: Metadata) -> list[int] | None:
    names = config.attacking_classes
    return class_numbers(list(map(str, names)), metadata.classes, len(metadata.classes)) if names else None


def may_show_examples(config: Config) -> bool:
    """Public data may be shown; a user's own only on request."""
    return config.show_examples or known_name(config.data) is not None


def as_typed(radius: Any) -> str | None:
    if isinstance(radius, dict):
        return ",".join(f"{column}={value}" for column, value in radius.items())
    return radius if isinstance(radius, str) else None


def _scaled(eps: Any, scale: float) -> Any:
    if isinstance(eps, Limits):
        return eps.model_copy(update={"down": _scaled(eps.down, scale), "up": _scaled(eps.up, scale)})
    return (np.asarray(eps) * scale).tolist()
