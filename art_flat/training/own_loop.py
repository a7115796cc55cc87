"""A session driven by calls from the user's own loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from art_flat.core.precision import dtype_for
from art_flat.core.speedups import Speedups
from art_flat.core.threat import Threat
from art_flat.data.checks import Expected, as_pair
from art_flat.engine import distributed
from art_flat.engine.batch_loss import BatchLoss, Task
from art_flat.engine.deferred import DeferredBackward
from art_flat.engine.session import Session
from art_flat.errors import InputError, refuse
from art_flat.interop.modules import LossFunction, network_around
from art_flat.methods import Clock, Method
from art_flat.methods.awp import awp_problems
from art_flat.overfitting.guard import Guardian, needs_guard
from art_flat.overfitting.pool import Pool
from art_flat.runtime import processes
from art_flat.runtime.randomness import derive, private_streams, seed_torch
from art_flat.runtime.weights import assign, cloned
from art_flat.settings.training import LossSettings
from art_flat.training.checks import attacking_mask, training_problems

_USUAL_RAMP_STEPS = 200
_POOL_STEPS = 1000
"""How long batches are sampled for the guard, where an epoch's length is not known."""


class OwnLoop:
    """Put together at the first batch, which tells the inputs' shape, the classes and the device.

    Only the next call shows that the optimizer has stepped, so each call ends the step before it.
    """

    def __init__(
        self, model: nn.Module, method: Method, loss: LossFunction | None, options: LossSettings, x: Tensor, y: Tensor
    ) -> None:
        self.options, self.wrapper = options, model if isinstance(model, DistributedDataParallel) else None
        self.net = net = network_around(model if self.wrapper is None else self.wrapper.module, x[:2].float(), loss)
        threat = Threat.build(options.eps, options.norm, options.clip_values, tuple(x.shape[1:]), net.device)
        expected = Expected(tuple(x.shape[1:]), net.loss.classes, threat)
        examples, _ = expected.read(x, y)
        x, y = self.canonical(x, y)
        state = method.initial_state(net, x.new_zeros(()).expand(2 * len(x) * options.accumulate, *x.shape[1:]))
        problems = list(training_problems(net, threat, method, x, y, examples.extremes))
        refuse([*problems, *(awp_problems(method, net, state) if options.awp else ())])
        attacking = attacking_mask(options.attacking_classes, options.class_names, net)
        usual_ramp = options.total_steps / 10 if options.total_steps else _USUAL_RAMP_STEPS
        seed = int(torch.randint(2**31, ())) if options.seed is None else options.seed
        self.session = session = Session(
            method=method,
            losses=BatchLoss(net, threat, state, options.ratio, attacking),
            updater=None,
            seed=processes.from_leader(derive(seed, 0)),
            steps_per_epoch=options.steps_per_epoch,
            total_steps=options.total_steps,
            ramp_steps=usual_ramp if options.eps_ramp_steps is None else options.eps_ramp_steps,
            awp=options.awp,
            awp_warmup_steps=options.awp_warmup_steps,
        )
        self._pool, self._pool_until = Pool(net.loss, attacking), 0
        if needs_guard(options.guard, method, threat):
            names = options.class_names
            session.supervisor = Guardian(options.guard, session, self._pool, batch_size=len(x), class_names=names)
            if options.probe_data is None:
                self._pool_until = options.steps_per_epoch or _POOL_STEPS
            else:
                self._pool.draw_from(*expected.read(*as_pair(options.probe_data), role="probe_data"))
        self._speedups: dict[torch.dtype | None, Speedups] = {}
        self._modes: list[bool] = []
        self._parts = self._rows = self.calls = 0
        self._streams = [stream.get_state() for stream in net.hardware.generators]
        with self._own_streams():
            session.begin_epoch(0)

    def canonical(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 inputs, and class indices or probabilities, without reading a value back from the device."""
        x, y = x.detach().to(self.net.device, torch.float32), y.detach().to(self.net.device)
        y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
        if y.ndim == 1 and y.is_floating_point() and self.net.loss.classes == 2:
            y = torch.stack([1 - y, y], dim=1)
        return x, y.long() if y.ndim == 1 else y.float()

    def train(self, x: Tensor, y: Tensor, autocast: torch.dtype | None) -> tuple[Tensor, dict[str, Tensor]]:
        session = self.session
        if self.calls < self._pool_until * self.options.accumulate:
            self._pool.add(x, y)
        with self._running(x, autocast), self._own_streams():
            self._end_finished_step()
            if not self._parts:
                self._task, self._rows = session.begin_step(), 0
            rows = slice(self._rows, self._rows + len(x))
            loss, metrics = distributed.as_one_pass(self.wrapper, partial(self._loss, x, y, rows))
        self._parts, self._rows, self.calls = self._parts + 1, rows.stop, self.calls + 1
        session.meter.add(("loss", *metrics), torch.stack([loss.detach(), *metrics.values()]), len(x))
        return loss, metrics

    def measure(self, x: Tensor, y: Tensor, autocast: torch.dtype | None) -> Tensor:
        """The method's loss at the full radius. The run does not move."""
        session = self.session
        own = session.losses
        losses = BatchLoss(self.net, own.threat, cloned(own.state), attacking=own.attacking)
        plan = session.method.plan(Clock(session.step, session.progress, np.random.default_rng(0), 0.5))
        losses.set_knobs(plan.knobs, 1.0)
        with self._running(x, autocast), private_streams(0, self.net.device):
            backward = DeferredBackward(self.net)
            return losses(Task(session.method, plan.variant), x, y, slice(0, len(x)), backward)[0].detach()

    def finish(self) -> None:
        if self._parts:
            self.session.step, self._parts = self.session.step + 1, 0
        self.net.rescan()
        with self.net.running(next(reversed(self._speedups.values()), Speedups()), weights_too=False):
            self.session.finish()

    def _loss(self, x: Tensor, y: Tensor, rows: slice) -> tuple[Tensor, dict[str, Tensor]]:
        backward = DeferredBackward(self.net)
        loss, metrics = self.session.losses(self._task, x, y, rows, backward)
        return backward.added_to(loss), metrics

    def _end_finished_step(self) -> None:
        session, steps = self.session, self.options.steps_per_epoch
        if self._parts == self.options.accumulate:
            self._parts = 0
            session.end_step()
            if steps and session.step % steps == 0:
                session.meter.close()
                session.begin_epoch(session.step // steps)

    @contextmanager
    def _running(self, x: Tensor, autocast: torch.dtype | None) -> Iterator[None]:
        """Follow what the user has changed in the model since the last call, and run it at its fastest."""
        net = self.net
        net.rescan()
        modes = [layer.training for layer in net.modules]
        if modes != self._modes or self.calls % 100 == 0:
            net.notice_randomness(x[:2])
            self._modes = modes
        if autocast not in self._speedups:
            self._speedups[autocast] = net.fastest(x[:2], self._dtype(x[:2], autocast))
        with net.running(self._speedups[autocast], weights_too=False):
            yield

    def _dtype(self, x: Tensor, autocast: torch.dtype | None) -> torch.dtype:
        """float16 needs a gradient scaler, which only the user can supply, so it is never chosen for them."""
        if self.options.precision != "auto":
            return dtype_for(self.options.precision, self.net, x)
        if not self.session.method.half_precision:
            return torch.float32
        dtype = autocast or dtype_for("auto", self.net, x)
        return torch.float32 if autocast is None and dtype == torch.float16 else dtype

    @contextmanager
    def _own_streams(self) -> Iterator[None]:
        """Attacks and dropout draw what they would in the trainers, and the user's own streams do not move."""
        generators = self.net.hardware.generators
        users = [generator.get_state() for generator in generators]
        for generator, state in zip(generators, self._streams, strict=True):
            generator.set_state(state)
        try:
            yield
        finally:
            self._streams = [generator.get_state() for generator in generators]
            for generator, state in zip(generators, users, strict=True):
                generator.set_state(state)

    def state_dict(self) -> dict[str, Any]:
        return {
            "session": self.session.state_dict(),
            "epoch": self.session.epoch_state(),
            "method": cloned(self.session.losses.state),
            "streams": list(self._streams),
            "step_finished": self._parts == self.options.accumulate,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        session = self.session
        if state["method"].keys() != session.losses.state.keys():
            raise InputError("This state was saved by an AdversarialLoss with another method.")
        session.load_state_dict(state["session"])
        session.load_epoch_state(state["epoch"])
        assign(list(session.losses.state.values()), [state["method"][name] for name in session.losses.state])
        self._parts = self.options.accumulate if state["step_finished"] else 0
        if processes.rank() == 0 and len(state["streams"]) == len(self._streams):
            self._streams = [stream.cpu() for stream in state["streams"]]
        else:  # The saved streams are the first process's, on its kind of device.
            with self._own_streams():
                seed_torch(derive(session.seed, session.step, processes.rank()), self.net.device)
