"""Robust accuracy that can be defended: the worst case over attacks, with every adversarial example verified."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor
from tqdm.auto import tqdm

from art_flat import __version__
from art_flat.core.criterion import class_indices
from art_flat.core.precision import dtype_for
from art_flat.core.scale import radius_too_large, radius_too_small
from art_flat.data.checks import Expected, as_pair
from art_flat.data.examples import Examples, data_digest
from art_flat.errors import InputError, TrainingError, brief, refuse
from art_flat.evaluation.autoattack import AutoAttacks
from art_flat.evaluation.judge import Judge, fast_copy
from art_flat.evaluation.ledger import BROKEN, OUTSIDE, UNTRIED, Ledger
from art_flat.evaluation.result import Report
from art_flat.evaluation.sanity import Checks, compare_attacks
from art_flat.evaluation.suites import Stage, Suite, suite_for
from art_flat.interop import classifier as adapter
from art_flat.interop.agreement import disagreements
from art_flat.runtime import processes
from art_flat.runtime.modes import plain_torch
from art_flat.runtime.randomness import derive, private_streams, seed_all
from art_flat.runtime.weights import is_small, state_digest
from art_flat.settings.options import Count, Options, Precision, Seed

_WORTH_FOLDING = 50_000
"""Forward passes of single examples from which tracing the model repays its time."""


class EvaluateOptions(Options):
    """The further keywords of ``evaluate``."""

    seed: Seed = 0
    batch_size: Count | None = None
    precision: Precision = "auto"
    checkpoint: Path | None = None
    checks: bool = True
    class_names: list[str] | None = None
    verbose: bool = True


@plain_torch()
def evaluate(
    classifier: PyTorchClassifier,
    x: Any,
    y: Any = None,
    *,
    eps: Any,
    norm: Any = "inf",
    attacks: Any = ("apgd",),
    **options: Any,
) -> Report:
    """Attack a classifier. Its weights, buffers, gradients and mode, and the global random state, stay as they were.

    :param eps: The radius in the units of the raw inputs: one number, or one for each feature.
    :param attacks: Names (``"fgsm"``, ``"pgd"``, ``"pgd-20-10"``, ``"apgd"``, ``"autoattack"``), or torchattacks or
        ART attack objects.
    :param seed: With ``batch_size``, it fixes the result.
    :param batch_size: By default it follows from the input size and the device.
    :param precision: Of the attacks' passes; ``"auto"`` is float16 on a GPU. Results are always checked in float32.
    :param checkpoint: A file to save progress in, and to resume from if it exists.
    :param checks: Whether to run the sanity checks.
    :param class_names: For ``by_class``.
    :param verbose: Whether to show a progress bar.
    """
    settings = EvaluateOptions(**options)
    net, threat = adapter.network_of(classifier), adapter.threat_of(classifier, eps, norm)
    processes.join(net.device)
    shape, classes = tuple(classifier.input_shape), classifier.nb_classes
    with private_streams(settings.seed, net.device), net.evaluating():
        examples, labels = Expected(shape, classes, threat).read(*(as_pair(x) if y is None else (x, y)))
        labels = class_indices(labels)
        sample = torch.from_numpy(examples[:: max(1, len(examples) // 64)]).to(net.device)
        refuse([*radius_too_large(threat, *examples.extremes, share=1.001), *radius_too_small(threat, sample)])
        auto = AutoAttacks(threat, shape, classes, classifier.channels_first)
        suites = _named_apart([suite_for(attack, auto, net) for attack in _listed(attacks)])
        few_x, few_y = torch.from_numpy(examples[:2]).to(net.device), labels[:2].to(net.device)
        refuse(disagreements(classifier, net, sample[:8]))
        identity = {
            "weights": state_digest(net.model.state_dict()),
            "model or preprocessing": brief(
                (adapter.layer_summary(classifier), adapter.preprocessing_summary(classifier))
            ),
            "data": data_digest(examples, labels),
            "threat model": brief(threat.describe()),
            "seed": settings.seed,
        }
        ledger = Ledger(settings.checkpoint, identity, len(examples))
        batch_size = settings.batch_size or net.hardware.attack_batch_size(math.prod(shape))
        fold = len(examples) * sum(stage.passes for suite in suites for stage in suite.stages) > _WORTH_FOLDING
        with fast_copy(net, few_x, few_y, dtype_for(settings.precision, net, few_x), fold=fold) as fast:
            run = _Run(Judge(net, fast, threat), auto, examples, labels, ledger, settings, batch_size)
            try:
                return run.report(suites, list(_ignored_defences(classifier)))
            except torch.OutOfMemoryError as error:
                raise TrainingError(f"The GPU ran out of memory. Try batch size {max(1, batch_size // 2)}.") from error


def sweep(classifier: PyTorchClassifier, x: Any, y: Any = None, *, eps: Sequence[Any], **options: Any) -> list[Report]:
    """``evaluate`` at each radius. With a ``checkpoint``, each saves to a numbered file beside it."""
    if isinstance(eps, str) or not hasattr(eps, "__len__") or not len(eps):
        raise InputError("sweep takes a list of radii as eps.")
    path = options.pop("checkpoint", None)
    saves = [path and Path(path).with_stem(f"{Path(path).stem}-{index}") for index in range(len(eps))]
    return [evaluate(classifier, x, y, eps=e, checkpoint=save, **options) for e, save in zip(eps, saves, strict=True)]


@dataclass
class _Run:
    judge: Judge
    auto: AutoAttacks
    x: Examples
    y: Tensor
    ledger: Ledger
    settings: EvaluateOptions
    batch_size: int

    def report(self, suites: list[Suite], warnings: list[str]) -> Report:
        predicted = self._predictions()
        right = predicted == self.y.numpy()
        survived, by_attack, stages = right, {}, {}
        for suite in suites:
            standing, after = self._survivors(suite, right)
            survived, by_attack[suite.name] = survived & standing, float(standing.mean())
            if len(after) > 1:
                stages[suite.name] = after
            warnings += self._overreach(suite, standing)
        if self.settings.checks:
            warnings += self._findings(suites, predicted, survived) + list(
                compare_attacks(by_attack, stages, len(right))
            )
        self.ledger.save()
        return Report(
            clean=float(right.mean()),
            robust=float(survived.mean()),
            by_attack=by_attack,
            stages=stages,
            by_class=self._by_class(right, survived),
            warnings=warnings,
            standard=any(suite.name == "autoattack" and not suite.changes for suite in suites),
            changes={suite.name: suite.changes for suite in suites if suite.changes},
            examples=len(right),
            threat=self.judge.threat.describe(),
            settings=self._provenance(suites),
            weights_sha256=self.ledger.identity["weights"],
            data_sha256=self.ledger.identity["data"],
            seconds=self.ledger.seconds,
        )

    def _batch(self, rows: Any) -> tuple[Tensor, Tensor]:
        device = self.judge.exact.device
        return torch.from_numpy(self.x[rows]).to(device), self.y[rows].to(device)

    def _predictions(self) -> np.ndarray:
        """Clean predictions; -1 where the output is NaN."""
        predicted = []
        for first in range(0, len(self.x), self.batch_size):
            x, _ = self._batch(slice(first, first + self.batch_size))
            best, index = self.judge.exact.scores(self.judge.outputs(x)).max(1)
            predicted.append(index.where(~best.isnan(), -1).cpu().numpy())
        return processes.from_leader(np.concatenate(predicted))

    def _survivors(self, suite: Suite, right: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        """Who is left standing after a suite, and the accuracy after each of its parts."""
        standing, after = right, {}
        shown = self.settings.verbose and processes.rank() == 0
        layout = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"
        with tqdm(desc=suite.name, disable=not shown, bar_format=layout, leave=False, total=1) as bar:
            for index, stage in enumerate(suite.stages):
                outcomes = self.ledger.of(stage.key)
                waiting = np.flatnonzero(standing & (outcomes == UNTRIED) & bool(self.judge.threat.eps.any()))
                later = int(standing.sum()) * sum(other.passes for other in suite.stages[index + 1 :])
                bar.total = max(1, bar.n + len(waiting) * stage.passes + later)
                bar.set_postfix_str(f"{stage.part}, {standing.mean():.1%} standing")
                for done in self._attack(stage, waiting, outcomes):
                    bar.update(done * stage.passes)
                standing = standing & (outcomes != BROKEN)
                after[stage.part] = float(standing.mean())
        return standing, after

    def _attack(self, stage: Stage, waiting: np.ndarray, outcomes: np.ndarray) -> Iterator[int]:
        """Attack the waiting examples in full batches, one for each process at a time, saving after each round."""
        world, device = processes.world(), self.judge.exact.device
        for first in range(0, len(waiting), self.batch_size * world):
            shares = np.array_split(waiting[first : first + self.batch_size * world], world)
            rows, found = shares[processes.rank()], np.empty(0)
            if len(rows):
                seed_all(derive(self.settings.seed, zlib.crc32(stage.key.encode()), int(rows[0])), device)
                found = self.judge.attack(stage, *self._batch(rows))
            for share, theirs in zip(shares, processes.gathered(found), strict=True):
                outcomes[share] = theirs
            self.ledger.save()
            yield sum(map(len, shares))

    def _overreach(self, suite: Suite, standing: np.ndarray) -> Iterator[str]:
        """FAB reports its nearest point however far that is; in any other attack, leaving the ball is a mistake."""
        stages = [stage for stage in suite.stages if stage.part != "fab-t"]
        if count := sum(int((standing & (self.ledger.of(stage.key) == OUTSIDE)).sum()) for stage in stages):
            yield f"{suite.name} went outside the threat model on {count} examples, which were not counted as broken."

    def _findings(self, suites: list[Suite], predicted: np.ndarray, survived: np.ndarray) -> list[str]:
        keys = [stage.key for suite in suites for stage in suite.stages]
        if (name := brief(keys)) not in self.ledger.findings:
            seed_all(derive(self.settings.seed), self.judge.exact.device)
            # On a large model the checks stay in proportion to the attacks.
            effort = len(self.x) * sum(stage.passes for suite in suites for stage in suite.stages)
            size = 32 if is_small(self.judge.exact.model) else min(32, self.batch_size, max(2, effort // 1000))
            checks = Checks(self.judge, self.auto, self.x, self.y, predicted, size)
            found = processes.on_leader(lambda: list(checks.findings(survived, square_ran="square" in keys)))
            self.ledger.findings[name] = found
        return self.ledger.findings[name]

    def _by_class(self, right: np.ndarray, survived: np.ndarray) -> list[dict[str, Any]]:
        y, names = self.y.numpy(), dict(enumerate(self.settings.class_names or []))
        counts, clean, robust = (np.bincount(y, weights) for weights in (None, right, survived))
        return [
            {"class": index, "name": names.get(index, str(index)), "examples": int(counts[index])}
            | {"clean": float(clean[index] / counts[index]), "robust": float(robust[index] / counts[index])}
            for index in np.flatnonzero(counts).tolist()
        ]

    def _provenance(self, suites: list[Suite]) -> dict[str, Any]:
        return {
            "attacks": [suite.name for suite in suites],
            "stages": {suite.name: [stage.key for stage in suite.stages] for suite in suites},
            "seed": self.settings.seed,
            "batch_size": self.batch_size,
            "precision": str(self.judge.fast.dtype).removeprefix("torch."),
            "checks": self.settings.checks,
            "device": self.judge.exact.hardware.name,
            "processes": processes.world(),
            "versions": {
                "art-flat": __version__,
                "torch": str(torch.__version__),
                "pyautoattack": version("pyautoattack"),
            },
        }


def _listed(attacks: Any) -> list[Any]:
    if not isinstance(attacks, list | tuple):
        return [attacks]
    if not attacks:
        raise InputError("attacks is empty. Name at least one, such as 'apgd'.")
    return list(attacks)


def _named_apart(suites: list[Suite]) -> list[Suite]:
    """Two objects of one attack class would share a name in ``by_attack``."""
    names = [suite.name for suite in suites]
    return [
        Suite(f"{suite.name} ({count + 1})", suite.stages, suite.changes)
        if (count := names[:i].count(suite.name))
        else suite
        for i, suite in enumerate(suites)
    ]


def _ignored_defences(classifier: PyTorchClassifier) -> Iterator[str]:
    if classifier.postprocessing_defences:
        yield "The classifier's postprocessing defences were left out: the attacks and accuracies use the raw outputs."
