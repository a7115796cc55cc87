"""Acting on the detector, so that a run never silently returns a collapsed model."""

import logging
import warnings
from typing import Any

from art_flat.engine.session import Session
from art_flat.errors import Diverged, RobustnessWarning
from art_flat.methods import FLAT, PGD, Method
from art_flat.overfitting.detector import LONGEST, SHORTEST, Watch
from art_flat.overfitting.diagnosis import Diagnosis, Reading
from art_flat.overfitting.selection import Kept, select
from art_flat.runtime import processes
from art_flat.settings.guard import Guard

GRAVE_EVENTS = ("diverged", "stopped", "restored", "not-robust")
"""The kinds of event that a user must not miss."""
_WIDEST = 0.45
"""No wider gap is ever accepted as a problem's own."""
_CLOSING = 0.06
"""The share of a relapsing run that recovery finishes, so that it does not end halfway into the next collapse."""


def _recovery(guard: Guard, method: Method) -> Method:
    """PGD takes as many steps as the run's own attack, up to ten, if that is more than the guard's."""
    steps = max(guard.steps, *(min(10, attack.steps) for attack in method.attacks()))
    return FLAT(lam=4.0) if guard.policy == "flat" else PGD(steps=steps)


class Guardian:
    """One run's guard: the engine's ``Supervisor``."""

    def __init__(self, guard: Guard, method: Method, session: Session, watch: Watch) -> None:
        self.guard, self.session, self.watch = guard, session, watch
        self.recovery = _recovery(guard, method)
        self.recovering = False
        self.last_healthy: Kept | None = None
        self.best: Kept | None = None
        self.last_pgd = 0.0
        self.told: list[str] = []
        self.ailing = False
        self.relapses = self.failed_checks = 0
        self.recovered_at: int | None = None
        self.closing = False

    @property
    def takeover(self) -> Method | None:
        return self.recovery if self.recovering or self.closing else None

    def wants_signals(self) -> bool:
        return self.session.step % SHORTEST == 0

    def after_step(self, signals: dict[str, float] | None) -> None:
        session, pace = self.session, self.watch.pace
        if self.relapses and not self.closing and session.step >= (1 - _CLOSING) * session.total_steps:
            self.closing = True
            session.announce("closing", f"The run keeps relapsing, so {type(self.recovery).__name__} finishes it.")
        stirred = signals is not None and not self.ailing and pace.stirred(signals)
        # The final look stands in for a routine probe that falls just before it.
        last = session.total_steps - (1 if stirred or self.ailing or self.recovering else SHORTEST + 1)
        if session.step > last or not (stirred or session.step >= pace.due):
            return
        verdict = self._probe()
        if verdict.kind == "diverged":
            self._tell("diverged", str(verdict))
            session.stopped = True
        elif self.guard.policy == "switch":
            self._switch(verdict.reading)
        elif verdict.kind == "overfitting":
            self._on_alarm(verdict)
        else:
            self._on_calm(verdict)

    def before_unguarded(self) -> None:
        """The method is about to give up its robustness, so keep what it has."""
        if self.session.step:
            self._probe()

    def _probe(self) -> Diagnosis:
        step = self.session.step
        verdict = self.watch.probe(step, self.session.strength, self.watch.allowance(step))
        self._note(verdict.reading, verdict.kind)
        if verdict.healthy:
            self._keep(verdict.reading)
        return verdict

    def _on_alarm(self, verdict: Diagnosis) -> None:
        policy, kept, fresh = self.guard.policy, self.last_healthy, not self.ailing
        self.ailing = True
        if policy == "stop" and verdict.grave:
            self._tell("alarm", str(verdict))
            self._warn("stopped", f"Stopped early, at step {self.session.step}. {verdict.evidence}")
            self.session.stopped = True
            return
        if not fresh:
            self._persist(verdict)
            return
        self.failed_checks = 0
        if policy in ("warn", "stop"):
            self._tell("alarm", str(verdict))
        else:
            self._tell("alarm", f"{verdict.evidence} Training with {type(self.recovery).__name__} until it recovers.")
            self.recovering = True
            self._set_stay()
            if kept is not None and (verdict.grave or verdict.reading.pgd < 0.5 * kept.pgd):
                self.session.restore(kept.snapshot)
                self.session.announce("rollback", f"Went back to the weights and optimizer state of step {kept.step}.")

    def _persist(self, verdict: Diagnosis) -> None:
        """Look less often while an alarm lasts. A gap that PGD training cannot close belongs to the problem."""
        self.failed_checks += 1
        self.watch.pace.due = self.session.step + min(LONGEST, SHORTEST * 2**self.failed_checks)
        gap = verdict.reading.gap
        if self.guard.policy == "pgd" and self.failed_checks >= 4 and self.watch.tolerance < gap < _WIDEST:
            self.watch.tolerance, self.watch.pace.due = gap, self.session.step + SHORTEST
            self.session.announce("tolerance", f"PGD training leaves a gap of {gap:.0%} too, so that much now passes.")

    def _set_stay(self) -> None:
        """Each quick relapse doubles the time before recovery is checked, up to a tenth of the run."""
        session = self.session
        quick = self.recovered_at is not None and session.step - self.recovered_at < LONGEST
        self.relapses = self.relapses + 1 if quick else 0
        stay = min(SHORTEST * 2 ** (self.relapses + 1), session.total_steps // 10)
        self.watch.pace.due = session.step + max(SHORTEST, stay)

    def _on_calm(self, verdict: Diagnosis) -> None:
        session = self.session
        if self.ailing and verdict.reading.gap <= self.watch.tolerance:
            self.ailing = self.recovering = False
            self.recovered_at = session.step if self.guard.policy in ("pgd", "flat") else None
            session.announce("recovered", f"The gap has closed: {verdict.reading.pgd:.0%} PGD accuracy.")
            self.watch.pace.after_probe(session.step, calm=False, alarm=False)
        # Every model starts out near constant.
        settled = session.step > max(session.ramp_steps, session.total_steps / 4)
        if verdict.kind == "constant" and settled and "constant" not in self.told:
            self._tell("constant", str(verdict))

    def _switch(self, reading: Reading) -> None:
        dropped, was_recovering = reading.pgd < self.last_pgd - 0.10, self.recovering
        if dropped:
            self._tell("alarm", f"PGD accuracy fell from {self.last_pgd:.0%} to {reading.pgd:.0%}. Switching to PGD.")
        elif was_recovering:
            self.session.announce("recovered", f"Switching back, at {reading.pgd:.0%} PGD accuracy.")
        self.recovering, self.last_pgd = dropped, reading.pgd
        self.watch.pace.due = self.session.step + SHORTEST

    def _keep(self, reading: Reading) -> None:
        if self.guard.policy == "warn":
            return
        self.last_healthy = None  # Let go of the old copy first.
        self.last_healthy = Kept(self.session.step, reading.pgd, self.session.snapshot())
        if self.watch.best is reading:
            self.best = self.last_healthy

    def finish(self) -> None:
        kept = [snapshot for snapshot in (self.last_healthy, self.best) if snapshot is not None]
        last, chosen = select(self.session, self.watch, kept, may_replace=self.guard.policy != "warn")
        if chosen.weights is not None:
            self.session.adopt(chosen.weights)
        verdict, accuracy = chosen.verdict, f"{chosen.verdict.reading.pgd:.0%} PGD accuracy"
        self._note(verdict.reading, verdict.kind, final=True, **({} if chosen.attacked else {"pgd": None}))
        if verdict.kind == "diverged":
            raise Diverged(f"{verdict} There are no healthy weights to go back to.")
        if chosen is not last:
            had = "diverged" if last.verdict.kind == "diverged" else f"{last.verdict.reading.pgd:.0%}"
            self._warn("restored", f"Returning {chosen.name} weights, at {accuracy}; the last had {had}.")
        feeble = verdict.reading.feeble
        never_learnt = verdict.kind != "constant" and verdict.reading.fgsm < feeble
        if verdict.grave and not never_learnt:
            self._warn("not-robust", f"The returned model is not robust. {verdict}")
        elif verdict.grave or verdict.reading.pgd_range()[1] < feeble:
            advice = "Train for longer or at a higher learning rate, or lower eps."
            self._warn("not-robust", f"The returned model is not robust, at {accuracy}. {advice}")

    def _note(self, reading: Reading, verdict: str, **more: Any) -> None:
        figures = {name: getattr(reading, name) for name in ("examples", "clean", "fgsm", "pgd")}
        self.session.note("probes", **(figures | {"verdict": verdict} | more))

    def _tell(self, kind: str, message: str) -> None:
        """The first event of a kind is a warning; repeats would bury the progress bar."""
        self.session.announce(kind, message, level=logging.INFO if kind in self.told else logging.WARNING)
        if kind not in self.told:
            self.told.append(kind)

    def _warn(self, kind: str, message: str) -> None:
        self.session.announce(kind, message)
        if processes.rank() == 0:
            warnings.warn(message, RobustnessWarning, stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        kept = {name: (value := getattr(self, name)) and value._asdict() for name in ("last_healthy", "best")}
        plain = {
            name: getattr(self, name)
            for name in (
                "recovering",
                "ailing",
                "relapses",
                "failed_checks",
                "recovered_at",
                "closing",
                "last_pgd",
                "told",
            )
        }
        return {"kept": kept, "plain": plain, "watch": self.watch.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state["plain"], **{name: kept and Kept(**kept) for name, kept in state["kept"].items()})
        self.watch.load_state_dict(state["watch"])
