"""Reading other libraries' attacks: the threat model that they stand for, and the same attack in our own terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from art.attacks import EvasionAttack
from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent, ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor

from art_flat.core.attacks import GradientAttack
from art_flat.core.network import Network
from art_flat.errors import InputError
from art_flat.interop.attacks import Perturb, norm_of
from art_flat.interop.classifier import threat_of
from art_flat.interop.device_attack import DeviceAttack
from art_flat.methods.base import AttackSpec
from art_flat.settings.options import NormName, norm_name


def threat_behind(attacks: Sequence[Any], classifier: PyTorchClassifier) -> tuple[Any, NormName]:
    """The largest radius among the attacks, in the units of the raw inputs, and their norm."""
    radii, norms = [], set()
    for attack in attacks:
        eps, norm = getattr(attack, "eps", None), norm_of(attack)
        if eps is None or norm is None:
            raise InputError(f"Pass `eps` for the guard to use: {type(attack).__name__} has no L∞ or L2 radius.")
        if not isinstance(attack, EvasionAttack) and classifier.clip_values is not None:
            low, high = classifier.clip_values
            eps = eps * (high.astype(float) - low)  # torchattacks works in 0..1.
        radii.append(np.asarray(eps, dtype=float))
        norms.add(norm)
    if len(norms) != 1:
        raise InputError("Pass `eps` and `norm` for the guard to use: the attacks do not share one norm.")
    return np.max(np.broadcast_arrays(*radii), axis=0).tolist(), norms.pop()


def steps_of(attack: Any) -> int:
    return int(getattr(attack, "max_iter", None) or getattr(attack, "steps", 1))


def on_device(attack: Any, classifier: PyTorchClassifier, net: Network) -> Perturb | None:
    """ART's FGSM or PGD without its trips through NumPy; None for other attacks, and for settings that ours lacks."""
    # ART's general PGD hands its work, and its settings, to one for the framework.
    attack = attack._attack if type(attack) is ProjectedGradientDescent else attack
    spec = _spec_of(attack)
    if spec is None or attack.estimator is not classifier:
        return None
    threat = threat_of(classifier, attack.eps, norm_name(attack.norm))
    # ART clips before it projects, which under L2 leaves more of the radius to the features that can move.
    one_step = GradientAttack(net, threat, step_size=spec.step_size, project=False)

    def perturb(x: Tensor, y: Tensor) -> Tensor:
        point, project = threat.random_start(x, spec.start) if spec.start else x, threat.projection(x)
        with net.evaluating():
            for _ in range(spec.steps):
                point = project(one_step(x, y, point))
        return point

    return perturb


def _spec_of(attack: Any) -> AttackSpec | None:
    if type(attack) is DeviceAttack:
        return AttackSpec(attack.max_iter, attack.step_size, attack.random_start)
    if type(attack) not in (FastGradientMethod, ProjectedGradientDescentPyTorch) or norm_of(attack) is None:
        return None
    unusual = any(getattr(attack, name, None) for name in ("minimal", "random_eps", "decay", "summary_writer"))
    by_feature = np.ndim(attack.eps) or np.ndim(attack.eps_step)
    if unusual or by_feature or attack.num_random_init > 1 or not attack.eps:
        return None
    if type(attack) is FastGradientMethod:
        return AttackSpec(start=attack.num_random_init)
    return (
        AttackSpec(attack.max_iter, attack.eps_step / attack.eps, attack.num_random_init) if attack.max_iter else None
    )
