"""RobustBench's leaderboards, and what a claim on one must rest on."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from art_flat.data.examples import data_digest
from art_flat.data.named import read_named
from art_flat.data.sampling import CIFAR10_TEST_SHA256
from art_flat.errors import InputError
from art_flat.evaluation.caveats import RANDOMISED, ZERO_GRADIENTS
from art_flat.evaluation.labels import eps_text
from art_flat.evaluation.result import Report
from art_flat.settings.options import number

TEST_SETS = {"cifar10": CIFAR10_TEST_SHA256}
"""The ``data_digest`` of official test sets. Others are read through torchvision, which verifies its files."""


@dataclass(frozen=True)
class Track:
    dataset: str
    classes: int
    threat: str
    eps: str

    def official_digest(self, data_dir: Path) -> str:
        if self.dataset in TEST_SETS:
            return TEST_SETS[self.dataset]
        test = read_named(self.dataset, data_dir).test
        assert test is not None
        return data_digest(test.x, torch.from_numpy(test.y))

    def objections(self, report: Report, weights: str, data_dir: Path) -> Iterator[str]:
        """Every reason why this evaluation cannot back a claim for these weights."""
        if report.weights_sha256 != weights:
            yield "The evaluation is of other weights than those in model.pt."
        if not report.standard:
            yield f"The figures come from {report.attack_label}, not from standard AutoAttack on every class."
        try:
            if report.data_sha256 != self.official_digest(data_dir):
                yield f"The {report.examples:,} examples evaluated are not the whole official {self.dataset} test set."
        except InputError as error:
            yield f"The official test set is needed to recognise the evaluation's data: {error}"
        if isinstance(report.eps, list) or abs(report.eps - number(self.eps)) > 1e-6:
            yield f"The evaluation's eps is {eps_text(report.eps)}, and the {self.threat} track's is {self.eps}."
        if report.threat["bounds"] != [0.0, 1.0]:
            yield "The evaluation's inputs were not bounded by 0 and 1, as RobustBench's are."
        for warning in report.warnings:
            if warning.kind in (RANDOMISED, ZERO_GRADIENTS):
                yield f"RobustBench takes only deterministic models with non-zero gradients. {warning}"

    def ranking(self, records: Path, architecture: str, robust: float) -> str | None:
        """Where an accuracy would stand among like entries in a copy of RobustBench's ``model_info`` folder."""
        folder = next((f for f in (records, records / "model_info") if (f / self.dataset / self.threat).is_dir()), None)
        if folder is None:
            return None
        rivals = {}
        for path in sorted((folder / self.dataset / self.threat).glob("*.json")):
            try:
                entry = json.loads(path.read_bytes())
                if _family(entry["architecture"]) == _family(architecture):
                    name = path.stem + (" (extra data)" if entry.get("additional_data") else "")
                    rivals[name] = float(entry.get("external") or entry["autoattack_acc"])
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{path} is not a RobustBench record: {error!r}") from error
        table = sorted([*rivals.items(), ("this model", 100 * robust)], key=lambda entry: -entry[1])
        place = [name for name, _ in table].index("this model") + 1
        lines = [f"{index:4}  {accuracy:6.2f}  {name}" for index, (name, accuracy) in enumerate(table, 1)]
        return "\n".join([f"It would rank {place} of {len(table)} among {architecture} entries:", *lines])


TRACKS = (
    Track("cifar10", 10, "Linf", "8/255"),
    Track("cifar10", 10, "L2", "0.5"),
    Track("cifar100", 100, "Linf", "8/255"),
)


def track_for(classes: int, norm: str) -> Track | None:
    return next((track for track in TRACKS if track.classes == classes and track.threat == f"L{norm}"), None)


def _family(architecture: str) -> str:
    """The leaderboard lists some PreActResNets as ResNets, so the two count as one."""
    return re.sub(r"preact|[^a-z0-9]", "", architecture.lower())
