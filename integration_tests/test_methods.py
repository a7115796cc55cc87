"""Each method's defining property, against a calculation in plain torch."""

import copy

import numpy as np
import pytest
import torch
import torchattacks
from support import close, convnet, flat_weights, mlp, trained, trainer_for, wrap
from torch.nn.functional import cross_entropy, kl_div, one_hot

from art_flat.core.attacks import GradientAttack
from art_flat.interop.classifier import network_of, threat_of
from art_flat.methods import METHODS, Clock, method_named
from art_flat.runtime.randomness import derive

EPS, RATE = 0.1, 0.5


def losses(model, x, y):
    return cross_entropy(model(x), y, reduction="none")


def gradient(model, x, y, **options):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(losses(model, x, y).sum(), x, **options)[0]


class Linf:
    name, eps = "inf", 0.1

    def size(self, delta):
        return delta.abs().flatten(1).amax(1).view(-1, 1, 1, 1)

    def ascent(self, gradient):
        return self.eps * gradient.sign()

    def shrunk(self, delta):
        return delta.clamp(-self.eps, self.eps)

    def noise(self, x):
        return torch.empty_like(x).uniform_(-1, 1) * self.eps


class L2:
    name, eps = "2", 0.7

    def size(self, delta):
        return delta.flatten(1).norm(dim=1).view(-1, 1, 1, 1)

    def ascent(self, gradient):
        return self.eps * gradient / self.size(gradient)

    def shrunk(self, delta):
        return delta * (self.eps / self.size(delta)).clamp(max=1)

    def noise(self, x):
        return self.ascent(torch.randn_like(x)) * torch.rand(len(x)).view(-1, 1, 1, 1)


BALL = Linf()


@pytest.fixture(params=[Linf(), L2()], ids=["inf", "2"])
def ball(request, monkeypatch):
    """The norm that the formulas below are worked in."""
    monkeypatch.setitem(globals(), "BALL", request.param)
    return request.param


def inside(x, point):
    return (x + BALL.shrunk(point - x)).clamp(0, 1).detach()


def noise(x):
    return BALL.noise(x)


def ascend(model, x, y, start, steps=1, size=1.0):
    for _ in range(steps):
        start = inside(x, start + size * BALL.ascent(gradient(model, start, y)))
    return start


def kl(clean, moved):
    return kl_div(moved.log_softmax(1), clean.softmax(1), reduction="batchmean")


def descend(model, loss):
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= RATE * parameter.grad
    model.zero_grad()


@pytest.fixture
def check(digits, ball):
    """One update by a method must equal one plain SGD step on ``formula``, given the same random numbers."""
    x, y = digits[0][:24], digits[1][:24]

    def run(name, formula, model=None, **settings):
        model = model or convnet()
        twin, before = copy.deepcopy(model), flat_weights(model)
        classifier = wrap(model, lambda parameters: torch.optim.SGD(parameters, RATE))
        trainer = trainer_for(classifier, method_named(name, **settings), norm=ball.name, eps=ball.eps)
        trainer.fit(x, y, 24, 1, shuffle=False)
        torch.manual_seed(derive(derive(0, 0), 0, 1))
        descend(twin, loss := formula(twin, torch.tensor(x), torch.tensor(y)))
        assert (flat_weights(twin) - before).abs().max() > 1e-3
        close(flat_weights(model), flat_weights(twin), 5e-5)
        return trainer.history[0], loss.item()

    return run


def sharpened():
    """An untrained network is too nearly linear for FLAT's penalty to show."""
    model = convnet()
    with torch.no_grad():
        model[-1].weight *= 8
    return model


def test_flat_step_is_the_formula(check):
    def formula(model, x, y):
        k, delta = 0.2, (x + BALL.ascent(gradient(model, x, y))).clamp(0, 1) - x
        clean, inner, end = losses(model, torch.cat([x, x + k * delta, x + delta]), y.repeat(3)).chunk(3)
        lpr = ((1 - k) * clean + k * end - inner) / k
        assert (lpr < 0).any() and (lpr > 0).any()
        return end.mean() + 4 * (-lpr).clamp(min=0).mean()

    record, loss = check("flat", formula, sharpened(), lam=4, k=0.2)
    assert record["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(("share", "count"), [(1, 24), (0.25, 6)])
def test_flat_trades(check, share, count):
    def formula(model, x, y):
        start = (x + noise(x) / 2).clamp(0, 1)
        end = ascend(model, x, y, start)
        outputs = model(torch.cat([start, (start + 0.4 * (end - start))[:count], end])).split([24, count, 24])
        first, inner, last = (cross_entropy(part, y[: len(part)], reduction="none") for part in outputs)
        penalty = ((inner - 0.6 * first[:count] - 0.4 * last[:count]) / 0.4).relu().mean()
        assert penalty > 0
        return first.mean() + 5 * kl(outputs[0], outputs[2]) + 2 * penalty

    check("flat-trades", formula, sharpened(), k=0.4, share=share)


@pytest.mark.parametrize("after", [0, 0.5])
def test_flat_quick(check, after):
    def formula(model, x, y):
        start = (x + noise(x) / 2).clamp(0, 1)
        end = ascend(model, x, y, start)
        if after:
            return losses(model, end, y).mean()
        points = torch.cat([end, start[:6], (start + 0.4 * (end - start))[:6]])
        last, first, inner = losses(model, points, torch.cat([y, y[:6], y[:6]])).split([24, 6, 6])
        penalty = ((inner - 0.6 * first - 0.4 * last[:6]) / 0.4).relu().mean()
        assert penalty > 0
        return last.mean() + 3 * penalty

    check("flat-quick", formula, sharpened(), after=after, share=0.25, k=0.4, lam=3)


def test_flat_quick_focuses_on_likely_examples(check, monkeypatch):
    plan = METHODS["flat-quick"].plan
    monkeypatch.setattr(METHODS["flat-quick"], "plan", lambda self, clock: plan(self, clock._replace(progress=0.5)))

    def formula(model, x, y):
        each = losses(model, ascend(model, x, y, (x + noise(x) / 2).clamp(0, 1)), y)
        weights = (-each).exp().detach() ** 0.4
        return (weights * each).sum() / weights.sum()

    check("flat-quick", formula, sharpened(), focus=0.8)


def corner(model, x, y):
    return (x + BALL.ascent(ascend(model, x, y, inside(x, x + noise(x)), 10, 0.25) - x)).clamp(0, 1)


def unprojected(model, x, y):
    start = (x + 2 * noise(x)).clamp(0, 1)
    point = (start + BALL.ascent(gradient(model, start, y))).clamp(0, 1)
    assert BALL.size(point - x).max() > 1.3 * BALL.eps
    return point


POINTS = {
    "standard": lambda model, x, y: x,
    "fgsm": lambda model, x, y: ascend(model, x, y, x),
    "fast": lambda model, x, y: ascend(model, x, y, inside(x, x + noise(x)), size=1.25),
    "pgd": lambda model, x, y: ascend(model, x, y, inside(x, x + noise(x)), 10, 0.25),
    "pgd-large": lambda model, x, y: ascend(model, x, y, x, 10, 1.0),
    "pgd-corner": corner,
    "nfgsm": unprojected,
}


@pytest.mark.parametrize("name", POINTS)
def test_trains_on_its_own_point(check, name):
    check(name, lambda model, x, y: losses(model, POINTS[name](model, x, y), y).mean(), mlp())


@pytest.mark.parametrize(("mix", "same_as"), [((1, 0, 0), "standard"), ({"fgsm": 1}, "fgsm"), ((0, 0, 2), "pgd")])
def test_hybrid_branches(check, mix, same_as):
    check("hybrid", lambda model, x, y: losses(model, POINTS[same_as](model, x, y), y).mean(), mlp(), mix=mix)


def test_hybrid_attacks_have_their_own_radii(check):
    def formula(model, x, y):
        return losses(model, (x + 0.03 / BALL.eps * BALL.ascent(gradient(model, x, y))).clamp(0, 1), y).mean()

    check("hybrid", formula, mix=(0, 1, 0), fgsm_eps=0.03, pgd_eps=0.2)


def test_draws_follow_their_distributions():
    rng = np.random.default_rng(0)

    def plans(name, **settings):
        return [method_named(name, **settings).plan(Clock(index, 0.0, rng, 0.6)) for index in range(3000)]

    ks, kinds = [plan.knobs["k"] for plan in plans("flat")], [plan.variant for plan in plans("hybrid", mix=(1, 2, 1))]
    assert [ks.count(k) / 3000 for k in (0.1, 0.2, 0.4, 0.8)] == pytest.approx([0.4, 0.3, 0.2, 0.1], abs=0.03)
    assert [kinds.count(kind) / 3000 for kind in ("clean", "fgsm", "pgd")] == pytest.approx([0.25, 0.5, 0.25], abs=0.03)
    assert {plan.variant for plan in plans("hybrid", every="epoch")} == {"fgsm"}


def test_free_replays_and_carries_its_perturbation(digits, ball):
    x, y = torch.tensor(digits[0][:32]), torch.tensor(digits[1][:32])
    twin, delta = mlp(), torch.zeros_like(x[:16])
    for batch, labels in zip(x.split(16), y.split(16), strict=True):
        for _ in range(3):
            point = inside(batch, batch + delta).requires_grad_()
            descend(twin, losses(twin, point, labels).mean())
            delta = inside(batch, point + ball.ascent(point.grad)) - batch
    classifier = wrap(mlp(), lambda parameters: torch.optim.SGD(parameters, RATE))
    options = {"batch_size": 16, "fit": {"shuffle": False}, "norm": ball.name, "eps": ball.eps}
    ours = trained(classifier, x, y, method_named("free", replays=3), **options)
    close(ours, flat_weights(twin))


def test_yopo(check):
    def formula(model, x, y):
        point, total = inside(x, x + noise(x)), 0
        for _ in range(3):
            hidden = model[:2](point)
            loss = losses(model[2:], hidden, y).mean() / 3
            (costate,) = torch.autograd.grad(loss, hidden, retain_graph=True)
            for _ in range(2):
                point = inside(x, point + BALL.ascent((costate @ model[1].weight).view_as(x)) / 4)
            total = total + loss + (costate * model[:2](point)).sum()
        return total

    check("yopo", formula, mlp(), m=3, n=2)


def test_gradalign(check):
    def formula(model, x, y):
        first, second = gradient(model, x, y), gradient(model, inside(x, x + noise(x)), y, create_graph=True)
        cosine = (first * second).flatten(1).sum(1) / first.flatten(1).norm(dim=1) / second.flatten(1).norm(dim=1)
        return losses(model, ascend(model, x, y, x), y).mean() + 2 * (1 - cosine.mean())

    check("gradalign", formula, lam=2)


def test_stable_uses_the_smallest_step_that_fools(check, digits):
    model = mlp()
    trained(wrap(model), *digits, "standard")

    def formula(model, x, y):
        start = inside(x, x + noise(x))
        delta = ascend(model, x, y, start, size=1.25) - x
        shares = []
        for i in range(len(x)):
            tried = [(0, start[i]), (1 / 3, x[i] + delta[i] / 3), (2 / 3, x[i] + delta[i] * 2 / 3)]
            shares.append(next((share for share, point in tried if model(point[None]).argmax() != y[i]), 1))
        assert len(set(shares)) > 2
        return losses(model, x + torch.tensor(shares).view(-1, 1, 1, 1) * delta, y).mean()

    check("stable", formula, model)


def test_llr(check):
    def formula(model, x, y):
        clean, slope = losses(model, x, y), gradient(model, x, y, create_graph=True)

        def terms(point):
            linear = ((point - x) * slope).flatten(1).sum(1)
            return (losses(model, point, y) - clean - linear).abs(), linear.abs()

        point = inside(x, x + noise(x))
        for _ in range(2):
            point.requires_grad_()
            point = inside(
                x, point + BALL.ascent(torch.autograd.grad(terms(point)[0].sum(), point, retain_graph=True)[0])
            )
        residual, linear = terms(point)
        return (clean + 4 * residual + 3 * linear).mean()

    check("llr", formula, mlp())


def test_dropout_schedule(check):
    def formula(model, x, y):
        def dropped(points):
            hidden = model[:3](points)
            draws = torch.empty(hidden.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
            kept = draws.view(torch.uint8)[: hidden.numel()].view_as(hidden) >= 96
            assert kept.float().mean() == pytest.approx(0.625, abs=0.06)
            return model[3](hidden * kept / 0.625)

        return losses(dropped, ascend(dropped, x, y, x), y).mean()

    check("dropout-schedule", formula, mlp(), probability=0.375)
    method = method_named("dropout-schedule", probability=0.375, until=0.5)
    assert [method.plan(Clock(0, at, None, 0)).knobs["dropped"] for at in (0, 0.25, 0.9)] == [96, 48, 0]


def test_elle(check):
    def formula(model, x, y):
        first, second, share = inside(x, x + noise(x)), inside(x, x + noise(x)), torch.rand(len(x))
        between = first + share.view(-1, 1, 1, 1) * (second - first)
        gap = losses(model, between, y) - (1 - share) * losses(model, first, y) - share * losses(model, second, y)
        return losses(model, ascend(model, x, y, x), y).mean() + 1e5 * (gap**2).mean()

    check("elle", formula, mlp(), lam=1e5)


def test_trades(check):
    def formula(model, x, y):
        point = inside(x, x + noise(x) / 20)
        for _ in range(3):
            point.requires_grad_()
            point = inside(
                x, point + BALL.ascent(torch.autograd.grad(kl(model(x).detach(), model(point)), point)[0]) / 4
            )
        return losses(model, x, y).mean() + 6 * kl(model(x), model(point))

    check("trades", formula, mlp(), steps=3)


def test_mart(check):
    def formula(model, x, y):
        point = ascend(model.eval(), x, y, inside(x, x + noise(x) / 20), 3, 0.25)
        clean, moved = model.train()(torch.cat([x, point])).softmax(1).chunk(2)
        right = one_hot(y, 10).bool()
        boosted = -moved[right].log() - (1 - moved.masked_fill(right, 0).amax(1)).log()
        return (boosted + 5 * (clean * (clean / moved).log()).sum(1) * (1 - clean[right])).mean()

    check("mart", formula, sharpened(), steps=3)


def test_liet(check, monkeypatch):
    liet = METHODS["liet"]
    plan = liet.plan
    knobs = {"replaced": 0.3, "sign": -1.0, "weight": 50.0}
    monkeypatch.setattr(liet, "plan", lambda self, clock: plan(self, clock)._replace(knobs=knobs))

    def formula(model, x, y):
        patterns = BALL.ascent(gradient(model, torch.full((10, 1, 8, 8), 0.5), torch.arange(10)))
        start = (x - torch.where(torch.rand_like(x) < 0.3, noise(x), patterns[y])).clamp(0, 1)
        spread = torch.rand(len(x), 10) * (1 - one_hot(y, 10))
        target = 0.4 * one_hot(y, 10) + 0.6 * spread / spread.sum(1, keepdim=True)
        before, after = model(start), model(ascend(model, x, target, start))
        middle = ((before.softmax(1) + after.softmax(1)) / 2).log()
        return cross_entropy(after, target) + 50 * (kl(before, middle) + kl(after, middle)) / 2

    check("liet", formula, mlp())


@pytest.mark.parametrize("steps", [1, 5])
def test_our_attack_equals_torchattacks(digits, steps):
    classifier, x, y = wrap(convnet().eval()), torch.tensor(digits[0][:40]), torch.tensor(digits[1][:40])
    size = 1 / steps**0.5
    ours = GradientAttack(network_of(classifier), threat_of(classifier, EPS, "inf"), steps=steps, step_size=size)
    assert isinstance(ours, torchattacks.attack.Attack)
    theirs = torchattacks.PGD(classifier.model, EPS, EPS * size, steps, random_start=False)(x, y)
    assert ((ours(x, y) - theirs).abs() > 1e-6).sum() <= 2  # Rounding may flip the sign of a gradient near 0.
