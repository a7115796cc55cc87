"""Checks for the usual ways in which a robust accuracy turns out to be false."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from art_flat.core.attacks import GradientAttack, slope
from art_flat.errors import Caveat
from art_flat.evaluation import caveats
from art_flat.evaluation.attacks.base import Stage
from art_flat.evaluation.bench import Scored
from art_flat.evaluation.judge import Judge
from art_flat.evaluation.progress import BROKEN
from art_flat.overfitting.diagnosis import is_constant

_OVERSTATED = "The robust accuracy is probably too high."
_EXAMPLES = 32
"""How many examples each check looks at."""
_DIRECTIONS = 24
_STEP = 0.125
"""In radii. Over a longer step, honest but rough models disagree with their gradients too."""
_LEAST_AGREEMENT = 0.85


@dataclass(frozen=True)
class Checks:
    judge: Judge
    data: Scored
    batch_size: int

    def outputs(self) -> Iterator[Caveat]:
        x, _ = next(self._batches(np.ones_like(self.data.right)))
        first, *again = (self.judge.outputs(x) for _ in range(3))
        if any((other - first).norm() > 1e-4 * first.norm() for other in again):
            message = "The outputs are randomised: one input gives different ones, which these attacks ignore."
            yield Caveat(caveats.RANDOMISED, f"{message} {_OVERSTATED}")
        if self.data.probabilities:
            message = "The model gives probabilities in place of logits, which weakens attacks. Remove its softmax."
            yield Caveat(caveats.PROBABILITIES, message)
        classes = self.judge.exact.loss.classes
        counts = [np.bincount(values.clip(0), minlength=classes) for values in (self.data.predicted, self.data.y)]
        if is_constant(*(count.tolist() for count in counts)):
            yield Caveat(
                caveats.CONSTANT,
                f"The model is a majority-class predictor: it gives class {counts[0].argmax()} for nearly every input, "
                "so its accuracy under attack shows no robustness.",
            )

    def gradients(self, among: np.ndarray) -> Iterator[Caveat]:
        """Whether the gradients at these examples say how the outputs really change."""
        parts = [self._examine(x, y) for x, y in self._batches(among)]
        useless, agreement = map(torch.cat, zip(*parts, strict=True))
        if (share := float(useless.float().mean())) > 0.05:
            message = f"Gradients are zero or masked at {share:.0%} of examples, so gradient attacks fail there."
            yield Caveat(caveats.ZERO_GRADIENTS, f"{message} {_OVERSTATED}")
        elif (typical := float(agreement.nanmedian())) < _LEAST_AGREEMENT:
            yield Caveat(
                caveats.MASKED_GRADIENTS,
                f"Gradients are partly masked: they agree with real changes of the output to only {typical:.2f}, where "
                f"1 is full agreement. Rounding or noise inside a model does that. {_OVERSTATED}",
            )

    def huge_radius(self, among: np.ndarray) -> Iterator[Caveat]:
        net, threat, clean = self.judge.precise, self.judge.threat, float(self.data.right.mean())
        smallest, largest = (extreme.to(net.device) for extreme in self.data.x.extremes)
        span = (largest - smallest).max() if smallest.ndim > 1 else largest - smallest
        huge = replace(threat, eps=2 * torch.maximum(span, threat.eps), norm="inf", restrictions=None)
        attack = GradientAttack(net, huge, steps=30, step_size=0.05, objective=self.judge.margin)
        broken = torch.cat([attack.search(x, y)[1] for x, y in self._batches(among)])
        if (left := clean * float((~broken).float().mean())) > min(1 / net.loss.classes, 0.9 * clean):
            message = f"Accuracy does not fall to chance at a huge eps: {left:.0%} remains."
            yield Caveat(caveats.HUGE_RADIUS, f"{message} {_OVERSTATED}")

    def black_box(self, square: Stage, survivors: np.ndarray) -> Iterator[Caveat]:
        found = torch.cat([self.judge.attack(square.run, x, y).outcomes for x, y in self._batches(survivors)])
        if (broken := int((found == BROKEN).sum())) >= max(3, 0.08 * len(found)):
            yield Caveat(
                caveats.BLACK_BOX,
                f"A short black-box attack broke {broken} of {len(found)} examples that the white-box ones did not. "
                f"Gradients may be masked. {_OVERSTATED} Run autoattack.",
            )

    def _batches(self, eligible: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(eligible))[:_EXAMPLES])
        for first in range(0, len(rows), self.batch_size):
            yield self.data.batch(rows[first : first + self.batch_size], self.judge.exact.device)

    def _examine(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each example's gradient is useless; and its cosine with central differences, or NaN if none moved.

        The differences are taken around random points: around stored pixels, a small step would cross no rounding.
        """
        judge, threat = self.judge, self.judge.threat
        at_input = slope(judge.exact, x, y, judge.margin).gradient.flatten(1)
        centre, project = threat.random_start(x), threat.projection(x)
        centre = project(threat.snap(centre))
        gradient = slope(judge.exact, centre, y, judge.margin).gradient
        real, predicted = [], []
        for _ in range(_DIRECTIONS):
            step = _STEP * threat.ascent(torch.randn_like(x), x)
            ahead, behind = (threat.snap(project(point)) for point in (centre + step, centre - step))
            real.append(judge.margin(judge.outputs(ahead), y) - judge.margin(judge.outputs(behind), y))
            predicted.append((gradient * (ahead - behind)).flatten(1).sum(1))
        changes = torch.stack(real).double()
        agreement = cosine_similarity(changes, torch.stack(predicted).double(), dim=0, eps=1e-30)
        # Changes as small as float32's rounding say nothing.
        rounding = 1e-5 * judge.logits(judge.outputs(centre)).nan_to_num(neginf=0.0).abs().amax(1)
        useless = (at_input == 0).all(1) | at_input.isnan().any(1)
        return useless, agreement.where(changes.abs().amax(0) > rounding, torch.nan)


def compare_attacks(by_attack: dict[str, float], stages: dict[str, dict[str, float]], count: int) -> Iterator[Caveat]:
    """What the attacks' results on so many examples say about each other."""
    parts = stages.get("autoattack", {})
    white = [value for name, value in by_attack.items() if name not in ("square", "black-box", "autoattack")]
    white += [parts["fab-t"]] if parts else []
    black = min(parts.get("square", 1.0), by_attack.get("square", 1.0))
    if white and (min(white) - black) * count > max(1.5, 0.002 * count):
        yield Caveat(
            caveats.BLACK_BOX,
            f"The black-box Square attack beat the white-box ones by {100 * (min(white) - black):.1f} points. "
            "Gradients may be masked, and an adaptive attack may do better still.",
        )
    several = [value for name, value in by_attack.items() if name.startswith("pgd")]
    if several and (min(several) - by_attack.get("fgsm", 1.0)) * count > max(2.5, 0.03 * count):
        yield Caveat(caveats.ONE_STEP, f"One-step FGSM beat PGD, a sign of masked gradients. {_OVERSTATED}")
