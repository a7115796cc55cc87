from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from art_flat.core.network import Network
from art_flat.methods.base import AttackSpec, Method, Step
from art_flat.settings.options import Count, Positive


class _Reached(Exception):
    """Ends a forward pass at the first layer."""


class YOPO(Method):
    """You Only Propagate Once (Zhang et al., arXiv:1905.00877).

    Each of ``m`` full passes adds a weight gradient and fixes the gradient p at the first layer's output; ``n`` steps
    then ascend ⟨p, layer(x + δ)⟩ through that layer alone, and that product adds to the layer's gradient too.
    The passes are averaged where the authors sum them and divide the learning rate by m.

    :param layer: The first layer's name; by default the first convolution or linear layer.
    """

    compilable: ClassVar[bool] = False
    m: Count = 5
    n: Count = 3
    step_size: Positive = 0.25
    layer: str | None = None

    def attacks(self) -> list[AttackSpec]:
        return [AttackSpec(self.m * self.n, self.step_size, 1.0)]

    def problems(self, net: Network) -> Iterator[str]:
        layer = self._first_layer(net)
        if layer is None:
            yield f"YOPO cannot find the first layer ({self.layer or 'a convolution or linear layer'}). Set layer=."
        elif not any(parameter.requires_grad for parameter in layer.parameters()):
            yield "YOPO trains the first layer, which is frozen. Unfreeze it, or use another method."

    def loss(self, step: Step) -> Tensor:
        layer, confine = self._first_layer(step.net), step.threat.projection(step.x)
        point = step.threat.random_start(step.x)
        products = torch.zeros((), device=point.device)
        for _ in range(self.m):
            loss, costate, scale = self._full_pass(step, layer, point)
            with step.net.attacking():
                for _ in range(self.n):
                    leaf = point.detach().requires_grad_()
                    (gradient,) = torch.autograd.grad(_output_of(layer, step.net, leaf), leaf, costate)
                    point = confine(point.add(step.threat.ascent(gradient, step.x), alpha=self.step_size))
            products = products + (_output_of(layer, step.net, point).float() * costate).sum() / scale
        # The last pass's loss as the value, the inner products as the gradient still to be added.
        return loss + (products - products.detach())

    def _full_pass(self, step: Step, layer: Any, point: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        """Add one pass's weight gradient; return its loss, the gradient at the layer's output, and that one's scale."""
        costates: list[Tensor] = []

        def watch(layer: nn.Module, inputs: Any, output: Tensor) -> None:
            output.register_hook(costates.append)

        with layer.register_forward_hook(watch):
            loss = step.train_on(point)
        scale = step.backward(loss / self.m)
        return loss.detach(), costates[-1], scale

    def _first_layer(self, net: Network) -> nn.Module | None:
        if self.layer is not None:
            return dict(net.model.named_modules()).get(self.layer)
        kinds = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear
        return next((layer for layer in net.modules if isinstance(layer, kinds)), None)


def _output_of(layer: Any, net: Network, point: Tensor) -> Tensor:
    """Run the network, preprocessing included, only as far as ``layer``."""
    outputs: list[Tensor] = []

    def stop(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        outputs.append(output)
        raise _Reached

    with layer.register_forward_hook(stop), suppress(_Reached):
        net(point)
    return outputs[0]
