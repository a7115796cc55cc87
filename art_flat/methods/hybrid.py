from dataclasses import replace
from typing import Any, Literal

from pydantic import field_validator
from torch import Tensor

from art_flat.errors import refuse, unknown
from art_flat.methods.base import AttackSpec, Clock, Method, Plan, Step, pick
from art_flat.settings.options import Count, NonNegative, Positive

KINDS = ("clean", "fgsm", "pgd")


class Hybrid(Method):
    """Clean, FGSM and PGD steps drawn at random.

    Zhong, "Improving Model Robustness through Hybrid Adversarial Training", draws once an epoch. One clean epoch
    erases all robustness, so the default draws once a batch.

    :param mix: Weights of clean, FGSM and PGD steps: three numbers, or a dict with those names.
    :param fgsm_eps: FGSM's own radius in input units, if not the trainer's; ``pgd_eps`` likewise.
    :param step_size: PGD's step, in its radii.
    """

    mix: tuple[NonNegative, NonNegative, NonNegative] = (1.0, 1.0, 1.0)
    every: Literal["batch", "epoch"] = "batch"
    fgsm_eps: NonNegative | None = None
    pgd_eps: NonNegative | None = None
    steps: Count = 10
    step_size: Positive = 0.25

    @field_validator("mix", mode="before")
    @classmethod
    def _three_weights(cls, mix: Any) -> Any:
        if isinstance(mix, dict):
            refuse(unknown("kind of step", kind, KINDS) for kind in mix if kind not in KINDS)
            return [mix.get(kind, 0) for kind in KINDS]
        if not hasattr(mix, "__len__") or len(mix) != 3:
            raise ValueError("give three weights, for clean, FGSM and PGD steps.")
        return mix

    @field_validator("mix")
    @classmethod
    def _not_all_zero(cls, mix: tuple[float, ...]) -> tuple[float, ...]:
        if not any(mix):
            raise ValueError("at least one weight must be above 0.")
        return mix

    def _spec(self, kind: str) -> AttackSpec:
        if kind == "fgsm":
            return AttackSpec(eps=self.fgsm_eps)
        return AttackSpec(self.steps, self.step_size, 1.0, self.pgd_eps)

    def attacks(self) -> list[AttackSpec]:
        return [self._spec(kind) for kind, weight in zip(KINDS[1:], self.mix[1:], strict=True) if weight]

    def plan(self, clock: Clock) -> Plan:
        by_epoch = self.every == "epoch"
        kind = KINDS[pick(self.mix, clock.epoch_draw if by_epoch else clock.rng.random())]
        return Plan(variant=kind, guarded=not (by_epoch and kind == "clean"))

    def loss(self, step: Step) -> Tensor:
        if step.variant == "clean":
            return step.train_on(step.x)
        spec = self._spec(str(step.variant))
        if spec.eps is not None:
            movable = step.threat.eps > 0
            step.threat = replace(step.threat, eps=step.strength * spec.eps * movable)
        return step.train_on(step.run(spec))
