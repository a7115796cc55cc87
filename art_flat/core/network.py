"""A model as methods and attacks see it: raw float32 inputs in, float32 outputs out."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from art_flat.core import speedups
from art_flat.core.criterion import Criterion, class_indices
from art_flat.core.masks import SharedMasks
from art_flat.core.patchwork import Patchwork
from art_flat.core.precision import with_scaled_gradient
from art_flat.core.speedups import Speedups
from art_flat.core.winograd import TiledConvolutions, is_wide_kernel
from art_flat.errors import InputError
from art_flat.runtime import internals
from art_flat.runtime.hardware import Hardware
from art_flat.runtime.modes import modes_kept
from art_flat.runtime.randomness import device_state, host_state, private_streams

log = logging.getLogger("art_flat")

Transform = Callable[[Tensor], Tensor]
BatchTransform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def logits_of(outputs: Any, examples: int) -> Tensor:
    """One row an example, from a tensor of any usual shape, an object with ``logits``, or the first of several."""
    if not isinstance(outputs, Tensor):
        if isinstance(outputs, Mapping):
            outputs = outputs["logits"]
        else:
            outputs = outputs.logits if hasattr(outputs, "logits") else outputs[0]
    return outputs.reshape(examples, -1)


class Network:
    """A model with its preprocessing and loss.

    A plain call is a training pass. Inside ``attacking()`` or ``evaluating()`` a call changes nothing in the model.
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: Criterion,
        device: torch.device,
        *,
        fit_steps: Sequence[Transform] = (),
        predict_steps: Sequence[Transform] = (),
    ) -> None:
        self.model, self.loss, self.device, self.hardware = model, criterion, device, Hardware(device)
        self.fit_steps, self.predict_steps = fit_steps, predict_steps
        self._speedups = Speedups()
        self._compiled: Callable[[Tensor], Any] | None = None
        self._prepared: TorchFunctionMode | None = None
        self._patchwork: Patchwork | None = None
        self._batch_size = 1
        self._frozen = self._evaluating = self._whole_batch = False
        self._stochastic = True
        self.rescan()

    @property
    def dtype(self) -> torch.dtype:
        """What the layers compute in."""
        return self._speedups.dtype

    @property
    def compiled(self) -> bool:
        return self._compiled is not None

    def rescan(self) -> None:
        """Note which parameters train and which layers keep running statistics. Call it when those have changed."""
        self.modules = list(self.model.modules())
        self.trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._scripted = [layer for layer in self.modules if isinstance(layer, torch.jit.ScriptModule)]
        plain = [layer for layer in self.modules if not isinstance(layer, torch.jit.ScriptModule)]
        self._norms = [layer for layer in plain if getattr(layer, "track_running_stats", False)]

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.model.parameters()

    def __call__(self, x: Tensor) -> Tensor:
        if self._frozen and self.dtype == torch.float16 and x.requires_grad and torch.is_grad_enabled():
            return with_scaled_gradient(self._forward, x, by_example=self._evaluating)
        return self._forward(x)

    def joint(self, *points: Tensor) -> tuple[Tensor, ...]:
        """Outputs for several versions of one batch, in one pass: one set of BatchNorm statistics and dropout masks.

        A version after the first may hold only the batch's first few examples.
        """
        sizes = [len(point) for point in points]
        if not self._stochastic or len(points) == 1:
            return self(torch.cat(points)).split(sizes)
        # Compiled code would draw its own masks.
        with SharedMasks(sizes), torch.compiler.set_stance("force_eager") if self.compiled else nullcontext():
            return self(torch.cat(points)).split(sizes)

    def scores(self, outputs: Tensor) -> Tensor:
        return self.loss.scores(outputs)

    def correct(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Which examples are classified rightly. An output with a NaN never is."""
        best, predicted = self.scores(outputs.detach()).max(1)
        return (predicted == class_indices(y)) & ~best.isnan()

    @contextmanager
    def trying(self, x: Tensor) -> Iterator[None]:
        """For a first pass on inputs like ``x``, where a failure means that the model does not suit them."""
        try:
            with self.evaluating(), private_streams(0, self.device):
                yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError) as error:
            raise InputError(
                f"The model must turn float32 inputs of shape {tuple(x.shape)} into logits, but: {error}"
            ) from error

    def trial(self, x: Tensor) -> Tensor:
        """The model's outputs on a few inputs, checked for their form. Nothing in the model changes."""
        with self.trying(x), torch.enable_grad():
            outputs = self(x.clone().requires_grad_(self.loss.classes == 2))
        classes = self.loss.classes
        if outputs.shape[1] not in (classes, 1 if classes == 2 else classes):
            raise InputError(
                f"The model gives {outputs.shape[1]} outputs an example, but there are {classes} classes. "
                "Correct nb_classes or the last layer."
            )
        self.loss.notice_sigmoid(outputs)
        return outputs.detach()

    @contextmanager
    def attacking(self) -> Iterator[None]:
        """Layers stay in their modes, but no weight gets a gradient and no running statistic moves."""
        if self._frozen:
            yield
            return
        with ExitStack() as undo:

            def change(owner: Any, name: str, value: Any) -> None:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            change(self, "_frozen", True)
            for parameter in self.trainable:
                change(parameter, "requires_grad", False)
            for layer in self._norms:
                if layer.training:
                    change(layer, "track_running_stats", False)
            # TorchScript has compiled that flag in, so its statistics go to copies that are thrown away.
            for layer in self._scripted if self.model.training else ():
                for name, buffer in list(layer.named_buffers(recurse=False)):
                    change(layer, name, buffer.clone())
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """As ``attacking``, in eval mode."""
        if self._evaluating:
            yield
            return
        with modes_kept(self.model):
            self.model.eval()
            for layer in self.modules:
                # cuDNN differentiates a recurrent layer only in train mode, which without dropout is the same.
                if isinstance(layer, nn.RNNBase) and not layer.dropout:
                    layer.train()
            self._evaluating = True
            try:
                with self.attacking():
                    yield
            finally:
                self._evaluating = False

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """As ``attacking``, for many passes between which the weights stay as they are."""
        before = self._prepared
        if before is None and self.dtype != torch.float32:
            self._prepared = speedups.KeptCasts(self.dtype)
        elif before is None and self._speedups.tiles:
            self._prepared = TiledConvolutions()
        try:
            with self.attacking():
                yield
        finally:
            self._prepared = before

    @contextmanager
    def patching(self, x: Tensor) -> Iterator[Patchwork | None]:
        """While evaluating, for passes without gradients on versions of ``x`` that differ in small parts.

        Gives the ``Patchwork`` that makes them, if the model has been traced and gains from one.
        """
        model = self.model
        if self.hardware.gains_from_patches and isinstance(model, fx.GraphModule):
            self._patchwork = Patchwork(model) if Patchwork.suits(model, self._preprocessed(x)) else None
        try:
            yield self._patchwork
        finally:
            self._patchwork = None

    @contextmanager
    def accelerated(self, x: Tensor, dtype: torch.dtype) -> Iterator[None]:
        """For the block, run inputs like ``x`` in channels-last and ``dtype``; each only if the model bears it."""
        with self.running(self.fastest(x, dtype)):
            self.notice_randomness(x)
            try:
                yield
            finally:
                self.uncompile()

    def fastest(self, x: Tensor, dtype: torch.dtype) -> Speedups:
        """Try each speed-up on inputs like ``x``, and return those that the model bears."""
        found = Speedups()
        convolutions = [layer for layer in self.modules if isinstance(layer, nn.Conv2d)]
        if x.ndim == 4 and convolutions and all(map(self.hardware.trains_channels_last, convolutions)):
            if self._works_with(tried := found._replace(layout=torch.channels_last), x):
                found = tried
            else:
                log.info("The model does not take channels-last tensors (a .view, perhaps), so it runs without.")
        if dtype == torch.float32:
            if not (self.hardware.gains_from_tiles and any(map(is_wide_kernel, self.parameters()))):
                return found
            with TiledConvolutions(least_tiles=0):
                return found._replace(tiles=self._works_with(found, x))
        with internals.FusedAttention() as attention:
            works = self._works_with(found._replace(dtype=dtype), x)
        if not works:
            log.warning("The model fails or overflows in %s, so it runs in float32.", dtype)
            return found
        return found._replace(dtype=dtype, plain_attention=0 < attention.longest <= speedups.SHORT_SEQUENCE)

    @contextmanager
    def running(self, chosen: Speedups, *, weights_too: bool = True) -> Iterator[None]:
        """Apply speed-ups for the block. Without ``weights_too``, the weights stay as they lie in memory."""
        before, self._speedups = self._speedups, chosen
        try:
            with speedups.applied(chosen, self.model, self.loss.classes, weights_too=weights_too):
                yield
        finally:
            self._speedups = before

    def draws_random_numbers(self, x: Tensor) -> bool:
        """Whether a pass in the model's present mode moves a random stream, as dropout does."""
        with self.attacking(), torch.no_grad(), private_streams(0, self.device):
            before = host_state(), device_state(self.device)
            self(x)
            return before != (host_state(), device_state(self.device))

    def notice_randomness(self, x: Tensor) -> None:
        """Find out whether ``joint`` has masks to share. Call it again when the layers' settings have changed."""
        self._stochastic = self.draws_random_numbers(x)

    def compile(self, batch_size: int) -> None:
        """Send the passes of steps on batches of this size through ``torch.compile``."""
        self._compiled, self._batch_size = torch.compile(self.model, dynamic=False), batch_size

    @contextmanager
    def stepping(self, examples: int) -> Iterator[None]:
        """A training step. Compiling a shape costs tens of seconds, which probes and a ragged batch would not repay."""
        self._whole_batch = examples == self._batch_size
        try:
            yield
        finally:
            self._whole_batch = False

    def uncompile(self) -> None:
        self._compiled = None

    def _preprocessed(self, x: Tensor) -> Tensor:
        layout = self._speedups.layout
        # A copy, because the first layer may work in place.
        given = x.clone(memory_format=layout)
        for step in self.predict_steps if self._frozen else self.fit_steps:
            given = step(given)
        return given.contiguous(memory_format=layout if given.ndim == 4 else torch.contiguous_format)

    def _forward(self, x: Tensor) -> Tensor:
        given, dtype = self._preprocessed(x), self.dtype
        usual = self._whole_batch and not self._evaluating
        forward = self._compiled if usual and self._compiled is not None else self._patchwork or self.model
        with ExitStack() as stack:
            if dtype != torch.float32:
                # Autocast's cache would outlive a CUDA graph capture with stale weights.
                stack.enter_context(torch.autocast(self.device.type, dtype, cache_enabled=False))
            if self._prepared is not None and forward is not self._compiled:
                stack.enter_context(self._prepared)
            outputs = forward(given)
        logits = logits_of(outputs, len(x)).float()
        if self.loss.custom is None or isinstance(outputs, Tensor) or self._evaluating:
            return logits
        return self.loss.custom.packed(outputs, logits, self.loss.target(logits, logits.new_zeros(len(x)).long()))

    def _works_with(self, tried: Speedups, x: Tensor) -> bool:
        try:
            with self.running(tried), self.attacking(), torch.enable_grad(), private_streams(0, self.device):
                outputs = self(leaf := x.clone().requires_grad_())
                if outputs.requires_grad:
                    torch.autograd.grad(outputs.sum(), leaf, allow_unused=True)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            return False
        return bool(outputs.isfinite().all())
