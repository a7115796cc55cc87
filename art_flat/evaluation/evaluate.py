"""Robust accuracy that can be defended: the worst case over attacks, with every adversarial example verified."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, Dataset

from art_flat.data.examples import Examples
from art_flat.errors import InputError
from art_flat.evaluation import DEFAULT_ATTACKS
from art_flat.evaluation.attacks import Attacks
from art_flat.evaluation.job import Request, run_evaluation
from art_flat.evaluation.result import Report
from art_flat.evaluation.targets import Model
from art_flat.runtime.modes import plain_torch
from art_flat.settings.declaration import spelt_out
from art_flat.settings.evaluation import EvaluationKeywords, EvaluationSettings
from art_flat.settings.radii import Limits

Inputs = ArrayLike | Examples | Dataset | DataLoader | tuple[ArrayLike | Examples, ArrayLike]
Eps = ArrayLike | Limits


@plain_torch()
@spelt_out
def evaluate(
    classifier: Model,
    x: Inputs,
    y: ArrayLike | None = None,
    *,
    eps: Eps,
    attacks: Attacks = DEFAULT_ATTACKS,
    eps_label: str | None = None,
    **settings: Unpack[EvaluationKeywords],
) -> Report:
    """Attack a model. Its weights, buffers, gradients and mode, and the global random state, stay as they were.

    :param classifier: An ART ``PyTorchClassifier``, a module that gives logits, or the path of a ``model.pt2``.
    :param x: The inputs; or, without ``y``, a pair, a ``Dataset`` or a ``DataLoader``.
    :param eps: The radius in the units of the raw inputs: one number, one for each feature, or ``Limits``.
    :param attacks: Names, such as ``"triage"``, ``"pgd-20-10"`` or ``"autoattack"``; or torchattacks or ART attacks.
    :param eps_label: What to call the radius in reports and plots, such as ``"0.1std"``.
    """
    options = EvaluationSettings(**settings)
    saved = options.adversarial if isinstance(options.adversarial, Path) else None
    request = Request(eps, eps_label, options.checkpoint, saved)
    return run_evaluation(classifier, x, y, [request], attacks, options)[0]


@plain_torch()
@spelt_out
def sweep(
    classifier: Model,
    x: Inputs,
    y: ArrayLike | None = None,
    *,
    eps: Sequence[Eps],
    attacks: Attacks = DEFAULT_ATTACKS,
    eps_labels: Sequence[str | None] | None = None,
    **settings: Unpack[EvaluationKeywords],
) -> list[Report]:
    """``evaluate`` at each radius, in the order given, reusing at each what was found at the others.

    Each radius has its own numbered file beside ``checkpoint``, and beside ``adversarial``.

    :param eps_labels: What to call each radius in reports and plots.
    """
    options = EvaluationSettings(**settings)
    if isinstance(eps, str) or not hasattr(eps, "__len__") or not len(eps):
        raise InputError("sweep takes a list of radii as `eps`.")
    names = [None] * len(eps) if eps_labels is None else eps_labels
    if len(names) != len(eps):
        raise InputError(f"There are {len(eps)} radii, but {len(names)} `eps_labels`.")
    requests = [
        Request(radius, name, _numbered(options.checkpoint, index), _numbered(options.adversarial, index))
        for index, (radius, name) in enumerate(zip(eps, names, strict=True))
    ]
    return run_evaluation(classifier, x, y, requests, attacks, options)


def _numbered(path: Path | bool | None, index: int) -> Path | None:
    return path.with_stem(f"{path.stem}-{index}") if isinstance(path, Path) else None
