"""Acting on the probes, so that a run never silently returns a collapsed model."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeGuard

from art_flat.core.threat import Threat
from art_flat.engine.callbacks import Record
from art_flat.engine.session import Session
from art_flat.errors import Caveat, Diverged
from art_flat.methods import FLAT, PGD, Method
from art_flat.overfitting.diagnosis import Diagnosis
from art_flat.overfitting.final_check import Saved, select, shortcomings
from art_flat.overfitting.monitor import MAX_INTERVAL, MIN_INTERVAL, Monitor
from art_flat.overfitting.pool import Pool
from art_flat.overfitting.warning import warn
from art_flat.runtime import processes
from art_flat.settings.guard import Guard

CAVEAT_KINDS = ("diverged", "stopped", "restored", "not-robust", "lost-class")
"""The kinds of event that a user must not miss."""
_WIDEST_TOLERANCE = 0.45
"""No wider gap is ever accepted as a problem's own."""
_CLOSING_SHARE = 0.06
"""The share of a relapsing run that recovery finishes, so that it does not end halfway into the next collapse."""

Phase = Literal["watching", "alarmed", "recovering", "closing"]


def caveats_in(history: Iterable[Record]) -> list[Caveat]:
    """What the guard had to say of the model that a run returned."""
    events = (event for record in history for event in record["events"])
    return [Caveat(event["kind"], event["message"]) for event in events if event["kind"] in CAVEAT_KINDS]


def needs_guard(guard: Guard | None, method: Method, threat: Threat) -> TypeGuard[Guard]:
    """Training that attacks nothing cannot collapse."""
    return guard is not None and bool(method.attacks()) and bool(threat.eps.any())


@dataclass
class GuardState:
    """Checkpoints hold these fields by name. A new one needs a default, and a renamed one a migration."""

    phase: Phase = "watching"
    relapses: int = 0
    """Alarms in a row that came soon after a recovery."""
    failed_checks: int = 0
    """Probes that the present alarm has outlasted."""
    recovered_at: int | None = None
    last_pgd: float = 0.0
    reported: list[str] = field(default_factory=list)
    """The kinds of event that have been logged as warnings."""


class Guardian:
    """One run's guard: the engine's ``Supervisor``, as a state machine.

    ============  ===================  ========================================================================
    Phase         Trains with          Leaves for
    ============  ===================  ========================================================================
    watching      the run's method     on an alarm, recovering; or alarmed, if the policy only warns or stops
    alarmed       the run's method     watching, once the gap has closed
    recovering    the recovery method  watching, once the gap has closed
    closing       the recovery method  none; any phase enters it near the end of a run that keeps relapsing
    ============  ===================  ========================================================================
    """

    def __init__(
        self, guard: Guard, session: Session, pool: Pool, *, batch_size: int, class_names: Sequence[str] | None = None
    ) -> None:
        self.policy, self.session, self.class_names = guard.policy, session, class_names
        threat = session.losses.threat
        self.monitor = Monitor(session.net, threat, pool, batch_size=max(2, batch_size), tolerance=guard.tolerance)
        # PGD takes as many steps as the run's own attack, up to ten, if that is more than the guard's.
        steps = max(guard.steps, *(min(10, attack.steps) for attack in session.method.attacks()))
        self.recovery = FLAT(lam=4.0) if guard.policy == "flat" else PGD(steps=steps)
        self.state = GuardState()
        self.last_healthy: Saved | None = None
        self.best: Saved | None = None

    @property
    def takeover(self) -> Method | None:
        return self.recovery if self.state.phase in ("recovering", "closing") else None

    def wants_signals(self) -> bool:
        return self.session.step % MIN_INTERVAL == 0

    def after_step(self, signals: dict[str, float] | None) -> None:
        session, state, schedule = self.session, self.state, self.monitor.schedule
        if state.relapses and state.phase != "closing" and session.progress >= 1 - _CLOSING_SHARE:
            state.phase = "closing"
            session.announce("closing", f"The run keeps relapsing, so {type(self.recovery).__name__} finishes it.")
        jumped = state.phase == "watching" and signals is not None and schedule.signals_jumped(signals)
        # The final check takes the place of a probe on the last step.
        if session.step == session.total_steps or not (jumped or session.step >= schedule.due):
            return
        verdict = self._probe()
        if verdict.kind == "diverged":
            self._warn("diverged", str(verdict))
            session.stopped = True
        elif self.policy == "switch":
            self._switch(verdict.reading.pgd)
        elif self.policy == "stop" and verdict.kind == "overfitting" and verdict.grave:
            self._report("alarm", str(verdict))
            self._warn("stopped", f"Stopped early, at step {session.step}. {verdict.evidence}")
            session.stopped = True
        elif state.phase == "watching":
            self._while_watching(verdict)
        elif state.phase != "closing":
            self._during_alarm(verdict)

    def before_unguarded(self) -> None:
        """The method is about to give up its robustness, so keep what it has."""
        if self.session.step:
            self._probe()

    def _probe(self) -> Diagnosis:
        session = self.session
        verdict = self.monitor.probe(session.step, session.strength)
        self._note(verdict)
        if verdict.healthy and self.policy != "warn":
            self.last_healthy = None  # Let go of the old copy first.
            self.last_healthy = Saved(session.step, verdict.reading.pgd, session.snapshot())
            if self.monitor.best is verdict.reading:
                self.best = self.last_healthy
        # Every model starts out near constant.
        settled = session.step > session.ramp_steps and (session.total_steps is None or session.progress > 0.25)
        if verdict.kind == "constant" and settled and "constant" not in self.state.reported:
            self._report("constant", str(verdict))
        return verdict

    def _while_watching(self, verdict: Diagnosis) -> None:
        if verdict.kind != "overfitting":
            return
        self.state.failed_checks = 0
        if self.policy in ("warn", "stop"):
            self.state.phase = "alarmed"
            self._report("alarm", str(verdict))
        else:
            self._begin_recovery(verdict)

    def _begin_recovery(self, verdict: Diagnosis) -> None:
        session, state, saved = self.session, self.state, self.last_healthy
        state.phase = "recovering"
        self._report("alarm", f"{verdict.evidence} Training with {type(self.recovery).__name__} until it recovers.")
        quick = state.recovered_at is not None and session.step - state.recovered_at < MAX_INTERVAL
        state.relapses = state.relapses + 1 if quick else 0
        # Each quick relapse doubles the time before recovery is checked, up to a tenth of the run.
        longest = MAX_INTERVAL if session.total_steps is None else max(MIN_INTERVAL, session.total_steps // 10)
        self.monitor.schedule.due = session.step + min(MIN_INTERVAL * 2 ** (state.relapses + 1), longest)
        if saved is None or session.updater is None:
            return
        if verdict.grave or verdict.reading.pgd < 0.5 * saved.pgd:
            session.restore(saved.snapshot)
            session.announce("rollback", f"Went back to the weights and optimizer state of step {saved.step}.")

    def _during_alarm(self, verdict: Diagnosis) -> None:
        session, state, monitor, gap = self.session, self.state, self.monitor, verdict.reading.gap
        if verdict.kind == "overfitting":
            state.failed_checks += 1
            monitor.schedule.due = session.step + min(MAX_INTERVAL, MIN_INTERVAL * 2**state.failed_checks)
            # A gap that PGD training cannot close belongs to the problem.
            if self.policy == "pgd" and state.failed_checks >= 4 and monitor.tolerance < gap < _WIDEST_TOLERANCE:
                monitor.tolerance, monitor.schedule.due = gap, session.step + MIN_INTERVAL
                session.announce("tolerance", f"PGD training leaves a gap of {gap:.0%} too, so that much now passes.")
        elif gap <= monitor.tolerance:
            state.recovered_at = session.step if state.phase == "recovering" else None
            state.phase = "watching"
            session.announce("recovered", f"The gap has closed: {verdict.reading.pgd:.0%} PGD accuracy.")
            monitor.schedule.after_probe(session.step, healthy=False, alarm=False)

    def _switch(self, pgd: float) -> None:
        """Li et al.'s rule, which looks at PGD accuracy alone."""
        state = self.state
        dropped = pgd < state.last_pgd - 0.10
        if dropped:
            self._report("alarm", f"PGD accuracy fell from {state.last_pgd:.0%} to {pgd:.0%}. Switching to PGD.")
        elif state.phase == "recovering":
            self.session.announce("recovered", f"Switching back, at {pgd:.0%} PGD accuracy.")
        state.phase, state.last_pgd = "recovering" if dropped else "watching", pgd
        self.monitor.schedule.due = self.session.step + MIN_INTERVAL

    def finish(self) -> None:
        saved = [snapshot for snapshot in (self.last_healthy, self.best) if snapshot is not None]
        last, chosen = select(self.session, self.monitor, saved, may_replace=self.policy != "warn")
        if chosen.weights is not None:
            self.session.adopt(chosen.weights)
        verdict = chosen.verdict
        self._note(verdict, final=True)
        if verdict.kind == "diverged":
            raise Diverged(f"{verdict} There are no healthy weights to go back to.")
        if chosen is not last:
            had = "diverged" if last.verdict.kind == "diverged" else f"{last.verdict.reading.pgd:.0%}"
            has = f"{verdict.reading.pgd:.0%} PGD accuracy"
            self._warn("restored", f"Returning {chosen.name} weights, at {has}; the last had {had}.")
        for caveat in processes.on_leader(lambda: list(shortcomings(verdict, self.monitor, self.class_names))):
            self._warn(caveat.kind, str(caveat))

    def _note(self, verdict: Diagnosis, **more: bool) -> None:
        figures = {name: getattr(verdict.reading, name) for name in ("examples", "clean", "fgsm", "pgd")}
        self.session.note("probes", **figures, verdict=verdict.kind, **more)

    def _report(self, kind: str, message: str) -> None:
        """The first event of a kind is logged as a warning; repeats would bury the progress bar."""
        first = kind not in self.state.reported
        self.session.announce(kind, message, level=logging.WARNING if first else logging.INFO)
        if first:
            self.state.reported.append(kind)

    def _warn(self, kind: str, message: str) -> None:
        self.session.announce(kind, message)
        warn(Caveat(kind, message))

    def extend(self) -> None:
        """The run has been given more epochs, so it is no longer near its end."""
        if self.state.phase == "closing":
            self.state.phase = "watching"

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": asdict(self.state),
            "monitor": self.monitor.state_dict(),
            "last_healthy": self.last_healthy and self.last_healthy._asdict(),
            "best": self.best and self.best._asdict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = GuardState(**state["state"])
        self.monitor.load_state_dict(state["monitor"])
        self.last_healthy, self.best = (state[name] and Saved(**state[name]) for name in ("last_healthy", "best"))
