import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from art_flat.core.attacks import slope
from art_flat.core.criterion import class_indices, divergence, probabilities
from art_flat.core.network import Network
from art_flat.methods.base import AttackSpec, Clock, Method, Plan, Step
from art_flat.settings.options import Count, NonNegative, Share


class LIET(Method):
    """Label Information Elimination Training, after the authors' code (github.com/fzjcdt/LIET).

    The attack starts from plus or minus the label's pattern (the ascent at a mid-grey input), with a random share
    replaced by noise. The loss is randomly smoothed cross-entropy, which replaces the classifier's own loss, plus a
    growing weight times the Jensen–Shannon divergence between the start and the adversarial point.
    At 16/255 the authors use ``noise=2, project=False, replaced=(0, 1), smoothing=0.4, lam=20, refresh=10``.

    Departures: the weight grows by batch, not by epoch; patterns come from the unsmoothed loss; with under ten classes
    the smoothing shrinks, so that the right class stays the likeliest; inputs without bounds use their mean as grey.
    """

    lam: NonNegative = 100.0
    smoothing: Share = 0.6
    replaced: tuple[Share, Share] = (0.1, 0.5)
    noise: NonNegative = 1.0
    project: bool = True
    refresh: Count = 20

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(start=self.noise)]

    def initial_state(self, net: Network, batch: Tensor) -> dict[str, Tensor]:
        return {"gradients": batch.new_zeros(net.loss.classes, *batch.shape[1:])}

    def plan(self, clock: Clock) -> Plan:
        knobs = {
            "replaced": clock.rng.uniform(min(self.replaced), max(self.replaced)),
            "sign": 1.0 if clock.rng.random() < 0.5 else -1.0,
            "weight": self.lam * clock.progress,
        }
        return Plan(variant="refresh" if clock.batch % self.refresh == 0 else None, knobs=knobs)

    def loss(self, step: Step) -> Tensor:
        net, threat, x = step.net, step.threat, step.x
        if step.variant == "refresh":
            self._refresh(step)
        pattern = threat.ascent(step.state["gradients"][class_indices(step.y)], x)
        delta = torch.where(torch.rand_like(x) < step.knobs["replaced"], self.noise * threat.noise(x), pattern)
        start = threat.clipping(x)(x + step.knobs["sign"] * delta).requires_grad_()
        target = self._smoothed(probabilities(step.y, net.loss.classes))

        before = net.scores(net(start))
        start_losses = cross_entropy(before, target, reduction="none")
        # A sum, and a lifted one, keeps this gradient within float16's range.
        (gradient,) = torch.autograd.grad(64 * start_losses.sum(), start, retain_graph=True)
        moved = start.detach() + threat.ascent(gradient, x)
        outputs = net(threat.project(x, moved) if self.project else threat.clipping(x)(moved))
        after = net.scores(outputs)
        losses = cross_entropy(after, target, reduction="none")
        step.observe(outputs, losses, start_losses)
        middle = torch.logaddexp(before.log_softmax(1), after.log_softmax(1))
        return (losses + step.knobs["weight"] * (divergence(before, middle) + divergence(after, middle)) / 2).mean()

    def _refresh(self, step: Step) -> None:
        stored, grey = step.state["gradients"], step.x.mean(0)
        if step.threat.low is not None and step.threat.high is not None:
            centre = (step.threat.low + step.threat.high) / 2
            grey = torch.where(centre.isfinite(), centre, grey)
        labels = torch.arange(len(stored), device=stored.device)
        with step.net.evaluating():
            for part, wanted in zip(stored.split(len(step.x)), labels.split(len(step.x)), strict=True):
                part.copy_(slope(step.net, grey.expand_as(part).contiguous(), wanted).gradient)

    def _smoothed(self, labels: Tensor) -> Tensor:
        amount = self.smoothing * min(1.0, (1 - 1 / labels.shape[1]) / 0.9)
        spread = (torch.rand_like(labels) + 1e-6) * (1 - labels)
        return (1 - amount) * labels + amount * spread / spread.sum(1, keepdim=True)
