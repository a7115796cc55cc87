"""One call of ``evaluate`` or ``sweep``: check the request, attack each curve, and write the reports."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from art_flat import __version__
from art_flat.core.criterion import class_indices
from art_flat.core.precision import dtype_for, precision_name
from art_flat.core.scale import radius_too_large, radius_too_small
from art_flat.core.threat import Threat
from art_flat.data.checks import Expected, as_pair
from art_flat.data.examples import Examples, data_digest
from art_flat.errors import Caveat, InputError, TrainingError, brief, refuse
from art_flat.evaluation import adversarial, labels
from art_flat.evaluation.attacks import Attacks, Suite, Task, suites_for
from art_flat.evaluation.bench import Bench, Scored
from art_flat.evaluation.caveats import as_caveat
from art_flat.evaluation.copies import attackable, fast_copy
from art_flat.evaluation.curve import Radius, attack_curve
from art_flat.evaluation.judge import Judge
from art_flat.evaluation.progress import Progress
from art_flat.evaluation.result import Report
from art_flat.evaluation.sanity import compare_attacks
from art_flat.evaluation.targets import Model, Target, target_of
from art_flat.runtime import processes
from art_flat.runtime.randomness import derive, private_streams, seed_all
from art_flat.runtime.weights import state_digest
from art_flat.settings.names import class_numbers


class Request(NamedTuple):
    """One radius, as the caller gave it."""

    eps: Any
    label: str | None
    checkpoint: Path | None
    adversarial: Path | None


class _Planned(NamedTuple):
    request: Request
    task: Task
    suites: list[Suite]
    progress: Progress


def run_evaluation(
    model: Model, x: Any, y: Any, requests: list[Request], attacks: Attacks, options: Any
) -> list[Report]:
    """Everything that can be refused is refused before the first attack."""
    x, y = as_pair(x) if y is None else (x, y)
    x = Examples.of(x)
    target = target_of(model, x, options.clip_values)
    net, device = target.net, target.net.device
    threats = [Threat.build(request.eps, options.norm, target.bounds, target.shape, device) for request in requests]
    processes.join(device)
    with private_streams(options.seed, device), net.evaluating():
        x, y = Expected(target.shape, target.classes, threats[0]).read(x, y)
        y = class_indices(y)
        sample = torch.from_numpy(x[:: max(1, len(x) // 64)]).to(device)
        refuse(problem for threat in threats for problem in _scale_problems(threat, x, sample))
        suited = target.trial(sample[:8][: options.batch_size])
        batch_size = options.batch_size or suited
        caveats = [*map(as_caveat, options.caveats), *target.caveats]
        identity = {
            "weights": state_digest(net.model.state_dict()),
            "model or preprocessing": target.summary,
            "data": data_digest(x, y),
            "seed": options.seed,
        }
        chosen = set(class_numbers(options.attacking_classes or (), options.class_names, target.classes))
        attacking = sorted(chosen) if 0 < len(chosen) < target.classes else None
        plans = []
        for request, threat in zip(requests, threats, strict=True):
            if request.adversarial is not None:
                adversarial.check_destination(request.adversarial)
                if request.checkpoint is not None and request.checkpoint.resolve() == request.adversarial.resolve():
                    raise InputError("`checkpoint` and `adversarial` must be different files.")
            about, task = identity | {"threat model": brief(threat.describe())}, Task(target, threat)
            progress = Progress(request.checkpoint, about, len(x), keep_points=bool(options.adversarial))
            plans.append(_Planned(request, task, suites_for(attacks, task), progress))
        try:
            job = _Job(target, Scored.by(net, x, y.numpy(), batch_size), attacking, caveats, options, batch_size)
            return job.reports(plans)
        except torch.OutOfMemoryError as error:
            raise TrainingError(f"The GPU ran out of memory. Try `batch_size={max(1, batch_size // 2)}`.") from error


@dataclass(frozen=True)
class _Job:
    target: Target
    data: Scored
    attacking: list[int] | None
    caveats: list[Caveat]
    options: Any
    batch_size: int

    def reports(self, plans: list[_Planned]) -> list[Report]:
        curves: dict[str, list[int]] = {}
        for index in sorted(range(len(plans)), key=lambda index: float(plans[index].task.threat.eps.max())):
            curves.setdefault(labels.family(plans[index].task.threat.describe()), []).append(index)
        reports: dict[int, Report] = {}
        for curve in curves.values():
            reports.update(zip(curve, self._curve([plans[index] for index in curve]), strict=True))
        return [reports[index] for index in range(len(plans))]

    def _curve(self, plans: list[_Planned]) -> list[Report]:
        net, data, options, threat = self.target.net, self.data, self.options, plans[len(plans) // 2].task.threat
        spread = np.unique(np.linspace(0, len(data.y) - 1, min(32, self.batch_size), dtype=int))
        x, y = data.batch(spread, net.device)
        dtype = dtype_for(options.precision, net, x[:2])
        with attackable(net, threat) as precise, fast_copy(net, threat, x[:2], y[:2], dtype) as fast:
            seed_all(derive(options.seed), net.device)
            judge = Judge(net, precise, fast, threat, data.probabilities)
            judge, radii = judge.calibrated(x, y, insist=options.precision != "auto"), []
            for plan in plans:
                judge = replace(judge, threat=plan.task.threat)
                bench = Bench(judge, data, plan.progress, options.seed, self.batch_size, options.verbose)
                radii.append(Radius(plan.task, plan.suites, bench))
            attacked = data.right if self.attacking is None else data.right & np.isin(data.y, self.attacking)
            attack_curve(radii, attacked, checks=options.checks)
            return [self._report(plan.request, radii[index], radii[:index]) for index, plan in enumerate(plans)]

    def _report(self, request: Request, radius: Radius, smaller: list[Radius]) -> Report:
        right, robust, progress = self.data.right, radius.robust, radius.bench.progress
        stages = {
            suite.name: {part: float((right & ~broken).mean()) for part, broken in radius.broken[suite.name].items()}
            for suite in radius.suites
        }
        by_attack = {name: min(parts.values()) for name, parts in stages.items()}
        by_attack |= {name: float(robust.mean()) for name in radius.broken if name not in stages}
        compared = compare_attacks(by_attack, stages, len(right)) if self.options.checks else ()
        examples = adversarial.collect(radius, smaller) if self.options.adversarial else None
        if examples is not None and request.adversarial is not None:
            processes.on_leader(partial(adversarial.save, examples, request.adversarial))
        return Report(
            clean=float(right.mean()),
            robust=float(robust.mean()),
            by_attack=by_attack,
            stages={name: parts for name, parts in stages.items() if len(parts) > 1},
            by_class=self._by_class(robust),
            warnings=[*self.caveats, *radius.caveats, *compared],
            standard=self.attacking is None and any(s.name == "autoattack" and not s.changes for s in radius.suites),
            changes={suite.name: suite.changes for suite in radius.suites if suite.changes},
            examples=len(right),
            threat=radius.task.threat.describe() | self._attackers(),
            settings=self._provenance(radius),
            weights_sha256=progress.identity["weights"],
            data_sha256=progress.identity["data"],
            seconds=progress.seconds,
            eps_label=request.label or (request.eps if isinstance(request.eps, str) else None),
            left_out=self.options.left_out,
            adversarial=examples,
        )

    def _name(self, index: int) -> str:
        names = self.options.class_names or []
        return names[index] if index < len(names) else str(index)

    def _attackers(self) -> dict[str, Any]:
        if self.attacking is None:
            return {}
        return {"attacking_classes": self.attacking, "attacking_names": list(map(self._name, self.attacking))}

    def _by_class(self, survived: np.ndarray) -> list[dict[str, Any]]:
        counts, clean, robust = (np.bincount(self.data.y, weights) for weights in (None, self.data.right, survived))
        return [
            {"class": index, "name": self._name(index), "examples": int(counts[index])}
            | {"clean": float(clean[index] / counts[index]), "robust": float(robust[index] / counts[index])}
            for index in np.flatnonzero(counts).tolist()
        ]

    def _provenance(self, radius: Radius) -> dict[str, Any]:
        versions = {"art-flat": __version__, "torch": str(torch.__version__), "pyautoattack": version("pyautoattack")}
        return {
            "attacks": [suite.name for suite in radius.suites],
            "stages": {suite.name: [stage.key for stage in suite.stages] for suite in radius.suites},
            "seed": self.options.seed,
            "batch_size": self.batch_size,
            "precision": precision_name(radius.bench.judge.fast.dtype),
            "checks": self.options.checks,
            "device": self.target.net.hardware.name,
            "processes": processes.world(),
            "versions": versions,
        }


def _scale_problems(threat: Threat, x: Examples, sample: torch.Tensor) -> Iterator[str]:
    yield from radius_too_large(threat, *x.extremes, share=1.001)
    yield from radius_too_small(threat, sample)
