from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from art_flat.core.network import Network
from art_flat.errors import InputError, unknown
from art_flat.methods.base import AttackSpec, Method, Step
from art_flat.settings.options import Count, Positive

_KINDS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.MultiheadAttention, nn.RNNBase)


class _Reached(Exception):
    """Ends a forward pass at the first layer."""


class YOPO(Method):
    """You Only Propagate Once (Zhang et al., arXiv:1905.00877).

    Each of ``m`` full passes adds a weight gradient and fixes the gradient p at the first layer's output; ``n`` steps
    then ascend ⟨p, layer(x + δ)⟩ through that layer alone, and that product adds to the layer's gradient too.
    The passes are averaged where the authors sum them and divide the learning rate by m.

    :param layer: The first layer's name; by default the first convolution, linear, attention or recurrent layer to run.
    """

    compilable: ClassVar[bool] = False
    m: Count = 5
    n: Count = 3
    step_size: Positive = 0.25
    layer: str | None = None

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(self.m * self.n, self.step_size, 1.0)]

    def problems(self, net: Network) -> Iterator[str]:
        if self.layer is not None and self.layer not in dict(net.model.named_modules()):
            yield unknown("layer", self.layer, [name for name, _ in net.model.named_children()])
        elif isinstance(net.model, torch.jit.ScriptModule):
            yield "YOPO cannot reach inside TorchScript. Give it the model before scripting, or use another method."
        elif not any(
            parameter.requires_grad for layer in self._candidates(net)[:1] for parameter in layer.parameters()
        ):
            yield "YOPO trains the first layer, which is frozen. Unfreeze it, or use another method."

    def loss(self, step: Step) -> Tensor:
        layer, confine = _first_to_run(self._candidates(step.net), step.net, step.x)[0], step.threat.projection(step.x)
        point = step.threat.random_start(step.x)
        products = torch.zeros((), device=point.device)
        for _ in range(self.m):
            loss, costate, scale = self._full_pass(step, layer, point)
            with step.net.attacking():
                for _ in range(self.n):
                    leaf = point.detach().requires_grad_()
                    (gradient,) = torch.autograd.grad(_first_to_run([layer], step.net, leaf)[1], leaf, costate)
                    point = confine(point.add(step.threat.ascent(gradient, step.x), alpha=self.step_size))
            products = products + (_first_to_run([layer], step.net, point)[1].float() * costate).sum() / scale
        # The last pass's loss as the value, the inner products as the gradient still to be added.
        return loss + (products - products.detach())

    def _full_pass(self, step: Step, layer: Any, point: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        """Add one pass's weight gradient; return its loss, the gradient at the layer's output, and that one's scale."""
        costates: list[Tensor] = []

        def watch(layer: nn.Module, inputs: Any, output: Tensor) -> None:
            _first_tensor(output).register_hook(costates.append)

        with layer.register_forward_hook(watch):
            loss = step.train_on(point)
        scale = step.backward(loss / self.m)
        return loss.detach(), costates[-1], scale

    def _candidates(self, net: Network) -> list[nn.Module]:
        if self.layer is not None:
            return [net.model.get_submodule(self.layer)]
        return [layer for layer in net.modules if isinstance(layer, _KINDS)]


def _first_to_run(layers: list[nn.Module], net: Network, point: Tensor) -> tuple[nn.Module, Tensor]:
    """Run the network, preprocessing included, only as far as one of the layers; return that one and its output."""
    reached: list[tuple[nn.Module, Tensor]] = []

    def stop(layer: nn.Module, inputs: Any, output: Any) -> None:
        reached.append((layer, _first_tensor(output)))
        raise _Reached

    with ExitStack() as hooks, suppress(_Reached):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(stop))
        net(point)
    if not reached:
        raise InputError("YOPO cannot find the model's first layer. Name one that runs, as the method's layer.")
    return reached[0]


def _first_tensor(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
