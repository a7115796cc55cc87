"""Deciding when to probe, and probing: inside our loop or anyone else's."""

from dataclasses import asdict, dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from art_flat.core.criterion import Criterion
from art_flat.core.network import Network
from art_flat.core.threat import Threat
from art_flat.data.checks import Expected
from art_flat.data.examples import Examples
from art_flat.errors import InputError
from art_flat.interop.classifier import network_of, threat_of
from art_flat.overfitting.diagnosis import Diagnosis, Reading, diagnose
from art_flat.overfitting.probe import Probe, over_batches
from art_flat.runtime import processes
from art_flat.runtime.modes import plain_torch
from art_flat.settings.guard import TOLERANCE

SHORTEST = 20
"""Steps between probes at their closest, and between looks at the free signals."""
LONGEST = 500
_DRAW = 128


@dataclass
class Pace:
    """Probes come twice as far apart after each calm one, and close together after a doubtful one."""

    interval: int = SHORTEST
    due: int = SHORTEST
    ceiling: int = LONGEST
    baseline: dict[str, float] | None = None

    def after_probe(self, step: int, *, calm: bool, alarm: bool) -> None:
        # A run that has collapsed once will again, so long intervals must be earned back.
        self.ceiling = 2 * SHORTEST if alarm else min(LONGEST, self.ceiling + SHORTEST * calm)
        self.interval = min(2 * self.interval, self.ceiling) if calm else SHORTEST
        self.wait(step)

    def wait(self, step: int) -> None:
        self.due, self.baseline = step + self.interval, None

    def stirred(self, signals: dict[str, float]) -> bool:
        """Whether, since the last probe, more attacks lower the loss or accuracy under attack has leapt."""
        if self.baseline is None:
            self.baseline = signals
        before = self.baseline
        return (
            signals.get("abnormal", 0.0) > 1.5 * before.get("abnormal", 1.0) + 0.02
            or signals.get("accuracy", 0.0) > before.get("accuracy", 1.0) + 0.12
            or not abs(signals.get("loss", 0.0)) < float("inf")
        )


class Watch:
    """Probes a network on a fixed pool of examples, drawing more of them only while the answer is in doubt."""

    def __init__(
        self, net: Network, threat: Threat, x: Tensor, y: Tensor, *, batch_size: int, tolerance: float
    ) -> None:
        self.net, self.threat, self.x, self.y = net, threat, x, y
        self.batch_size, self.tolerance = batch_size, tolerance
        self.pace = Pace()
        self.best: Reading | None = None
        self.probes = 0

    def read(self, rows: slice = slice(None), strength: float = 1.0, *, pgd: bool = True) -> Reading:
        """All processes get the first one's reading, and so make the same decisions."""
        threat, x, y = self.threat.scaled(strength), self.x[rows], self.y[rows]

        def measure() -> Reading:
            one = partial(Probe.reading, pgd=pgd)
            parts = over_batches(one, self.net, threat, x, y, batch_size=self.batch_size, seed=self.probes)
            return reduce(add, parts)

        return processes.on_leader(measure)

    def allowance(self, step: int) -> int:
        """The most examples that one look may take, so that looking stays in proportion to the training so far."""
        return min(len(self.x), max(16, step * self.batch_size // 16))

    def probe(self, step: int, strength: float = 1.0, most: int | None = None) -> Diagnosis:
        """Judge the network at ``strength`` times the radius on up to about ``most`` examples; time the next probe."""
        most = most or len(self.x)
        draws = len(self.x) // min(most, _DRAW, max(32, 2 * self.batch_size))
        spans = [slice(len(self.x) * draw // draws, len(self.x) * (draw + 1) // draws) for draw in range(draws)]
        reading = self.read(spans[self.probes % draws], strength)
        for extra in range(1, draws * most // len(self.x)):
            if not reading.exceeds(self.tolerance) or reading.gap_range()[0] > self.tolerance:
                break
            reading += self.read(spans[(self.probes + extra) % draws], strength)
        self.probes += 1
        verdict = diagnose(reading, self.best, tolerance=self.tolerance)
        alarm = verdict.kind == "overfitting"
        if alarm or reading.gap <= self.tolerance or reading.exceeds(self.tolerance):
            self.pace.after_probe(step, calm=not alarm and reading.gap <= self.tolerance, alarm=alarm)
        else:  # A gap in a model that has learnt nothing yet is no alarm, but earns no longer interval.
            self.pace.wait(step)
        if verdict.healthy and strength == 1 and (self.best is None or reading.pgd >= self.best.pgd):
            self.best = reading
        return verdict

    def state_dict(self) -> dict[str, Any]:
        return {
            "pace": asdict(self.pace),
            "best": self.best and asdict(self.best),
            "probes": self.probes,
            "tolerance": self.tolerance,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pace, self.probes, self.tolerance = Pace(**state["pace"]), state["probes"], state["tolerance"]
        self.best = state["best"] and Reading(**state["best"])


class Detector:
    """Watches a model in your own training loop. Call ``step`` after each update.

    :param model: An ART ``PyTorchClassifier``, or a torch module that gives logits.
    :param x: Examples to probe on; up to 512 are kept. Do not use the test set.
    :param clip_values: The input bounds, for a torch module; a classifier has its own.
    """

    @plain_torch()
    def __init__(
        self,
        model: PyTorchClassifier | nn.Module,
        x: Any,
        y: Any,
        *,
        eps: Any,
        norm: Any = "inf",
        clip_values: Any = (0.0, 1.0),
        tolerance: float = TOLERANCE,
    ) -> None:
        examples = Examples.of(x)
        if isinstance(model, nn.Module):
            net = _plain_network(model, examples)
            threat = Threat.build(eps, norm, clip_values, examples.shape[1:], net.device)
        else:
            net, threat = network_of(model), threat_of(model, eps, norm)
        examples, labels = Expected(examples.shape[1:], net.loss.classes, threat).read(examples, y)
        rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:512].numpy()
        pool = torch.from_numpy(examples[rows]).to(net.device), labels[rows].to(net.device)
        net.trial(pool[0][:2])
        self._watch = Watch(net, threat, *pool, batch_size=_DRAW, tolerance=tolerance)
        self._abnormal: list[Tensor] = []
        self.steps = 0

    def step(self, clean_losses: Tensor | None = None, adversarial_losses: Tensor | None = None) -> Diagnosis | None:
        """Count an update, and return a diagnosis if it was time for a probe.

        The per-example losses before and after your attack are optional. They cost nothing, and bring a probe forward
        when attacks begin to lower the loss.
        """
        self.steps += 1
        stirred = False
        if clean_losses is not None and adversarial_losses is not None:
            self._abnormal.append((adversarial_losses < clean_losses).float().mean())
        if self._abnormal and self.steps % SHORTEST == 0:
            mine = self._watch.pace.stirred({"abnormal": float(torch.stack(self._abnormal).mean())})
            stirred = any(processes.gathered(mine))
            self._abnormal.clear()
        return self.check() if stirred or self.steps >= self._watch.pace.due else None

    @plain_torch()
    def check(self) -> Diagnosis:
        """Probe now."""
        self._watch.net.rescan()
        return self._watch.probe(self.steps)


def _plain_network(model: nn.Module, x: Examples) -> Network:
    if not len(x):
        raise InputError("There are no examples.")
    device = next(model.parameters()).device
    net = Network(model, Criterion(nn.CrossEntropyLoss(), 2, device), device)
    with net.evaluating(), torch.no_grad():
        width = net(torch.from_numpy(x[:2]).to(device)).shape[1]
    net.loss = Criterion(nn.CrossEntropyLoss() if width > 1 else nn.BCEWithLogitsLoss(), max(width, 2), device)
    return net
