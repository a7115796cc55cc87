"""The detector's rule and schedule, and the guard on a real collapse."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torchattacks
from support import adam, close, convnet, events, flat_weights, mlp, same_state, trained, trainer_for, wrap
from torch import nn

from art_flat import Detector, Guard, RobustnessWarning, TrainingError, evaluate
from art_flat.methods import Hybrid, Method, Plan
from art_flat.models.architectures import mlp as deep_mlp
from art_flat.overfitting import Reading, diagnose
from art_flat.overfitting.monitor import MAX_INTERVAL, ProbeSchedule

EPS = 0.3


def prone():
    """FGSM training collapses on this model at ``EPS``."""
    torch.manual_seed(0)
    return wrap(deep_mlp((1, 8, 8), 10, width=96, depth=3), lambda parameters: torch.optim.Adam(parameters, 5e-3))


def collapse_run(digits, guard, **fit):
    trainer = trainer_for(prone(), "fgsm", eps=EPS, eps_ramp_epochs=4, guard=guard)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(digits[0][:1400], digits[1][:1400], 64, 45, **fit)
    report = evaluate(
        trainer.get_classifier(),
        digits[0][1400:],
        digits[1][1400:],
        eps=EPS,
        attacks="pgd-50",
        checks=False,
        verbose=False,
    )
    return trainer, report.robust, [str(w.message) for w in caught if w.category is RobustnessWarning]


@pytest.fixture(scope="module")
def unguarded(digits):
    return collapse_run(digits, None)


@pytest.mark.parametrize("accuracy", [0.15, 0.45, 0.8])
def test_the_rule_scales_with_accuracy_and_allows_for_noise(accuracy):
    rng = np.random.default_rng(0)

    def alarms(kept):
        survivors = rng.binomial(512, accuracy, 500)
        return np.mean(
            [not diagnose(Reading(512, 0.9, n / 512, rng.binomial(n, kept) / 512)).healthy for n in survivors]
        )

    assert alarms(0.93) < 0.01 and alarms(0.7) > 0.98


def test_the_rule_names_each_failure():
    best = Reading(500, 0.8, 0.26, 0.25)
    assert diagnose(Reading(500, 0.8, 0.18, 0.17), best).healthy
    assert diagnose(Reading(20, 0.8, 0.2, 0.15)).healthy
    assert "PGD steps" in diagnose(Reading(500, 0.9, 0.05, 0.05), best).remedy
    assert "eps_ramp_epochs" in diagnose(Reading(500, 0.5, 0.5, 0.5, 0.7, (500, 0), (250, 250))).remedy
    assert diagnose(Reading(500, 1, 1, 1, 0.1, (491, 9), (490, 10))).healthy
    assert "learning rate" in (diverged := diagnose(Reading(500, 0, 0, 0, float("nan")))).remedy
    assert diverged.kind == "diverged"


def test_a_model_that_fgsm_nearly_always_fools_has_not_overfitted():
    def verdict(fgsm, classes, best=None):
        counts = (1000 // classes,) * classes
        return diagnose(Reading(1000, 0.9, fgsm, 0.0, 1.0, counts, counts), best).kind

    assert [verdict(0.04, 10), verdict(0.06, 10), verdict(0.04, 100)] == ["healthy", "overfitting", "overfitting"]
    assert verdict(0.04, 10, best=Reading(1000, 0.8, 0.3, 0.28)) == "overfitting"


def test_probes_spread_out_while_healthy_and_close_in_when_signals_jump():
    schedule, intervals = ProbeSchedule(), []
    for _ in range(7):
        schedule.after_probe(0, healthy=True, alarm=False)
        intervals.append(schedule.interval)
    assert intervals == [40, 80, 160, 320, MAX_INTERVAL, MAX_INTERVAL, MAX_INTERVAL]
    assert [schedule.signals_jumped({"abnormal": share}) for share in (0.02, 0.03, 0.1)] == [False, False, True]
    schedule.after_probe(1000, healthy=False, alarm=True)
    assert schedule.due == 1020


def test_the_guard_prevents_a_collapse(digits, unguarded, caplog):
    trainer, robust, told = collapse_run(digits, "pgd")
    # Over seeds, collapsed runs end under 0.08, guarded ones at 0.22 to 0.32, and PGD training at 0.27 to 0.32.
    assert unguarded[1] < 0.15 and robust > 0.2 and not told
    assert "alarm" in events(trainer) and "Catastrophic overfitting" in caplog.text
    assert 0 < sum(record["guard_steps"] for record in trainer.history) < trainer.history[-1]["step"]


def test_warn_changes_nothing_but_is_not_silent(digits, unguarded):
    trainer, _, told = collapse_run(digits, "warn")
    same_state(trainer.get_classifier().model.state_dict(), unguarded[0].get_classifier().model.state_dict())
    assert "alarm" in events(trainer) and "is not robust" in told[0]


def test_stop_ends_the_run_early_and_says_so(digits):
    trainer, _, told = collapse_run(digits, "stop")
    assert trainer.stopped and len(trainer.history) < 45 and "Stopped early" in told[0]


@pytest.mark.parametrize("policy", ["flat", "switch"])
def test_other_policies_take_over_and_never_end_silently_collapsed(digits, policy):
    trainer, robust, told = collapse_run(digits, policy)
    taken = sum(record["guard_steps"] for record in trainer.history)
    assert taken > 0 and (robust > 0.25 or told)
    if policy == "switch":
        assert taken <= 20 * events(trainer).count("alarm")


def test_a_sudden_collapse_is_rolled_back_with_the_optimizer(digits, unguarded, monkeypatch, capsys):
    from art_flat.engine.session import Session

    classifier, kept, restored = prone(), [], []

    def state():
        return flat_weights(classifier), copy.deepcopy(classifier.optimizer.state_dict()["state"])

    snapshot, restore = Session.snapshot, Session.restore
    monkeypatch.setattr(
        Session, "snapshot", lambda self, **options: (kept.append(state()), snapshot(self, **options))[1]
    )
    monkeypatch.setattr(
        Session, "restore", lambda self, saved: (restore(self, saved), restored.append((state(), kept[-1])))
    )

    def sabotage(record):
        if record["epoch"] == 8:
            classifier.model.load_state_dict(unguarded[0].get_classifier().model.state_dict())

    trainer = trainer_for(classifier, "fgsm", eps=0.25, eps_ramp_epochs=2, guard=Guard(tolerance=0.3), verbose=True)
    trainer.fit(*digits, 64, 14, callbacks=[sabotage])
    assert events(trainer)[:3] == ["alarm", "rollback", "recovered"]
    close(*restored[0], 0)
    assert "guard: rollback" in capsys.readouterr().err


def test_a_healthy_run_is_untouched(digits):
    def run(guard):
        trainer = trainer_for(wrap(convnet(dropout=0.1), adam), "fast", eps=0.05, guard=guard, ema=0.9, augment="crop")
        trainer.fit(*digits, 32, 4)
        return trainer

    guarded = run("pgd")
    same_state(guarded.get_classifier().model.state_dict(), run(None).get_classifier().model.state_dict())
    assert not events(guarded) and sum(len(record["probes"]) for record in guarded.history) >= 3


def test_a_clean_last_epoch_returns_the_earlier_snapshot(digits):
    class EndsClean(Hybrid):
        def plan(self, clock):
            return super().plan(clock._replace(epoch_draw=0.0 if clock.progress >= 0.5 else 0.9))

    trainer = trainer_for(prone(), EndsClean(every="epoch", steps=5, step_size=0.5), eps=0.15, guard="pgd")
    with pytest.warns(RobustnessWarning, match="Returning step"):
        trainer.fit(*digits, 32, 12, validation_data=digits)
    assert sum(record["guard_steps"] for record in trainer.history[6:]) == 0
    returned = evaluate(trainer.get_classifier(), *digits, eps=0.15, attacks="pgd", verbose=False).robust
    assert returned > trainer.history[-1]["val_pgd"] + 0.2


class Exploding(Method):
    after: int

    def plan(self, clock):
        return Plan(knobs={"factor": float("nan") if clock.batch >= self.after else 1.0})

    def loss(self, step):
        return step.train_on(step.attack()) * step.knobs["factor"]


def test_divergence_returns_the_last_healthy_weights_or_raises(digits):
    trainer = trainer_for(wrap(mlp(), adam), Exploding(after=70), guard="pgd")
    with pytest.warns(RobustnessWarning, match="had diverged"):
        trainer.fit(*digits, 32, 5)
    assert "diverged" in events(trainer) and (trainer.predict(digits[0]).argmax(1) == digits[1]).mean() > 0.6
    for guard in ("pgd", None):
        with pytest.raises(TrainingError, match="diverged.*learning rate"):
            trained(wrap(mlp()), *digits, Exploding(after=0), guard=guard)


@pytest.mark.parametrize("steps", [2, 10, 25])
def test_a_few_steps_on_a_collapsed_model_are_not_silent(digits, unguarded, steps):
    classifier = prone()
    classifier.model.load_state_dict(unguarded[0].get_classifier().model.state_dict())
    classifier.optimizer.param_groups[0]["lr"] = 1e-5
    with pytest.warns(RobustnessWarning, match="not robust"):
        trained(classifier, digits[0][: 32 * steps], digits[1][: 32 * steps], "fgsm", eps=EPS, guard="pgd")


def test_a_constant_predictor_is_reported(digits):
    model = mlp()
    model[3].bias.data[0] = 1e4
    with pytest.warns(RobustnessWarning, match="constant predictor.*eps_ramp_epochs"):
        trained(wrap(model), *digits, "fgsm", guard="pgd", epochs=2)


def test_the_detector_in_someone_elses_loop(digits):
    x, y, model = torch.tensor(digits[0]), torch.tensor(digits[1]), (classifier := prone()).model
    detector, attack, verdicts = Detector(model, x, y, eps=0.25), torchattacks.FGSM(model, 0.25), []
    for step in range(600):
        rows = torch.randint(len(x), (64,))
        attack.eps = min(0.25, step / 400)
        classifier.optimizer.zero_grad()
        nn.functional.cross_entropy(model(attack(x[rows], y[rows])), y[rows]).backward()
        classifier.optimizer.step()
        verdicts.append(detector.step())
    assert "overfitting" in [verdict.kind for verdict in verdicts if verdict]


def test_a_probe_changes_nothing(digits):
    model = convnet(dropout=0.5)
    model(torch.tensor(digits[0][:9])).sum().backward()
    state, gradient, stream = copy.deepcopy(model.state_dict()), model[0].weight.grad.clone(), torch.get_rng_state()
    Detector(wrap(model), *digits, eps=0.1).check()
    same_state(model.state_dict(), state)
    assert model.training and torch.equal(model[0].weight.grad, gradient) and torch.equal(torch.get_rng_state(), stream)
