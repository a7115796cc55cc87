"""Forward passes on images that differ from earlier ones only in a small rectangle, as a black-box attack's do.

In a convolutional network's early layers, such a change reaches only its surroundings. That patch is computed anew,
and the rest of each feature map is taken from the earlier pass. The outputs are the usual ones but for rounding.
"""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

_LEAST_PIXELS = 256
"""Of a smaller feature map, a patch soon covers the whole."""
_LEAST_PRODUCTS = 2e9
"""In a batch's convolutions that can be patched. With fewer, keeping track of the patches costs what they save."""
_POINTWISE = {
    *(nn.Identity, nn.Dropout, nn.BatchNorm2d, nn.Sigmoid, nn.Tanh, nn.Softplus, nn.Hardswish, nn.Mish),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.GELU, nn.SiLU),
    *(nn.functional.relu, nn.functional.leaky_relu, nn.functional.gelu, nn.functional.silu, torch.relu, "relu"),
    *(operator.add, operator.sub, operator.mul, operator.truediv, torch.add),
}

type _Box = tuple[range, ...]
"""Rows and columns of a feature map."""


class _Patch(NamedTuple):
    box: _Box
    values: Tensor


class _Slide(NamedTuple):
    """How a kernel moves along one axis."""

    reach: int
    stride: int
    padding: int
    inputs: int
    outputs: int

    def reached_by(self, changed: range) -> range:
        """The outputs that see these inputs; or one near them, if the stride skips them."""
        first = min(self.outputs - 1, max(0, -((self.reach - 1 - self.padding - changed.start) // self.stride)))
        return range(first, min(self.outputs, max(first, (changed[-1] + self.padding) // self.stride) + 1))

    def needed_for(self, wanted: range) -> range:
        """The inputs that these outputs see, begun on a stride so that the layer pads them as it pads the whole."""
        first = max(0, (wanted.start * self.stride - self.padding) // self.stride) * self.stride
        return range(first, min(self.inputs, wanted[-1] * self.stride - self.padding + self.reach))


class Patchwork(fx.Interpreter):
    """Stands in for a traced model in eval mode, without gradients.

    The first batch becomes the base, and each later one costs less the less it differs from that. ``adopt`` and
    ``narrow`` keep the base close to the batches to come.
    """

    def __init__(self, model: fx.GraphModule) -> None:
        super().__init__(model)
        self._varying: set[fx.Node] = set()
        for node in self.graph.nodes:
            if node is next(iter(self.graph.nodes)) or self._varying.intersection(node.all_input_nodes):
                self._varying.add(node)
        self._sizes: dict[fx.Node, torch.Size] = {}
        """Of the feature maps that are computed in patches."""
        self._slides: dict[fx.Node, list[_Slide]] = {}
        self._base: dict[fx.Node, Tensor] = {}
        self._latest: dict[fx.Node, _Patch] = {}
        self._begun = False
        self._products = 0

    @classmethod
    def suits(cls, model: fx.GraphModule, x: Tensor) -> bool:
        """Whether patches gain on this batch, and give the model's own outputs. Hooks, for one, may spoil them."""
        tried, changed = cls(model), x[:2].clone()
        changed[..., 1:4, 2:5] += x.std()
        try:
            with torch.no_grad():
                before = tried(x[:2].clone())
                if tried._products * len(x) < _LEAST_PRODUCTS:
                    return False
                found, wanted = tried(changed.clone()), model(changed)
            return bool((found - wanted).norm() < 0.01 * (before - wanted).norm())
        except (RuntimeError, TypeError, ValueError):
            return False

    def __call__(self, x: Tensor) -> Any:
        outputs = self.run(x)
        if not self._begun:
            self._begun, self._base = True, {node: base for node, base in self._base.items() if self._is_read(node)}
        return outputs

    def adopt(self, rows: Tensor) -> None:
        """Make the latest batch the base, for the examples with these indices."""
        for node, patch in self._latest.items() if len(rows) else ():
            self._base[node][_index(patch.box)][rows] = patch.values[rows]

    def narrow(self, rows: Tensor) -> None:
        """Later batches hold only the examples with these indices."""
        self._latest = {}
        for node, base in self._base.items():
            self._base[node] = base[rows]

    def run_node(self, n: fx.Node) -> Any:
        if not self._begun:
            return self._survey(n, super().run_node(n))
        if n not in self._sizes:
            return self._apply(n, None)
        if n.op == "placeholder":
            patch = _difference(super().run_node(n), self._base[n])
        elif slides := self._slides.get(n):
            box = tuple(map(_Slide.reached_by, slides, self.env[n.all_input_nodes[0]].box))
            needed = tuple(map(_Slide.needed_for, slides, box))
            origin = [span.start // slide.stride for span, slide in zip(needed, slides, strict=True)]
            patch = _Patch(box, self._apply(n, needed)[_index(box, origin)])
        else:
            axes = zip(*(self.env[source].box for source in n.all_input_nodes if source in self._sizes), strict=True)
            box = tuple(range(min(s.start for s in spans), max(s.stop for s in spans)) for spans in axes)
            patch = _Patch(box, self._apply(n, box))
        if n in self._base:
            self._latest[n] = patch
        return patch

    def _apply(self, node: fx.Node, box: _Box | None) -> Any:
        """Run a node on a box of its inputs, or on the whole of them."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: self._read(source, box))
        return getattr(self, node.op)(node.target, args, kwargs)

    def _read(self, node: fx.Node, box: _Box | None) -> Any:
        if node not in self._sizes:
            return self.env[node]
        patch, box = self.env[node], box or tuple(map(range, self._sizes[node]))
        if node not in self._base:
            return patch.values
        shared = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, patch.box, strict=True))
        values = self._base[node][_index(box)].clone()
        if all(shared):
            within, source = (_index(shared, [span.start for span in own]) for own in (box, patch.box))
            values[within] = patch.values[source]
        return values

    def _survey(self, node: fx.Node, out: Any) -> Any:
        """In the first pass, note whether a node's output can be computed in patches."""
        sources = [source for source in node.all_input_nodes if source in self._varying]
        is_map = isinstance(out, Tensor) and out.ndim == 4 and out.shape[2:].numel() >= _LEAST_PIXELS
        if node not in self._varying or not is_map or not all(source in self._sizes for source in sources):
            return out
        layer = self.fetch_attr(str(node.target)) if node.op == "call_module" else None
        if sources and (slides := _slides(layer, self._sizes[sources[0]], out.shape[2:])):
            self._slides[node] = slides
            self._products += layer.weight.numel() * out.shape[2:].numel() if isinstance(layer, nn.Conv2d) else 0
        elif sources and not self._is_pointwise(node, layer, out.shape[2:]):
            return out
        self._sizes[node], self._base[node] = out.shape[2:], out.clone()
        return out

    def _is_pointwise(self, node: fx.Node, layer: nn.Module | None, size: torch.Size) -> bool:
        def fits(source: fx.Node) -> bool:
            if source in self._varying:
                return self._sizes[source] == size
            shape = torch.as_tensor(self.env[source]).shape
            return shape[-2:].numel() == 1 and shape[:-3].numel() == 1

        by_batch = isinstance(layer, nn.BatchNorm2d) and (layer.training or layer.running_mean is None)
        known = (node.target if layer is None else type(layer)) in _POINTWISE
        return known and not by_batch and all(map(fits, node.all_input_nodes))

    def _is_read(self, node: fx.Node) -> bool:
        """Whether anything needs this feature map beyond its own patch."""
        return node.op == "placeholder" or any(
            user not in self._sizes or user in self._slides or len(self._varying & {*user.all_input_nodes}) > 1
            for user in node.users
        )


def _slides(layer: Any, given: torch.Size, size: torch.Size) -> list[_Slide]:
    """For rows and columns, if the layer is a plain convolution or pooling."""
    convolves = type(layer) is nn.Conv2d and layer.padding_mode == "zeros"
    if not convolves and not (type(layer) is nn.MaxPool2d and not layer.ceil_mode):
        return []
    settings = layer.kernel_size, layer.dilation, layer.stride, layer.padding
    slides = []
    for axis in range(2):
        kernel, dilation, stride, padding = (own[axis] if isinstance(own, tuple | list) else own for own in settings)
        reach = dilation * (kernel - 1) + 1
        padding = {"valid": 0, "same": (reach - 1) // 2}.get(padding, padding)
        slides.append(_Slide(reach, stride, padding, given[axis], size[axis]))
    return slides if all(slide.padding < slide.reach for slide in slides) else []


def _difference(x: Tensor, base: Tensor) -> _Patch:
    """The smallest patch, of at least a pixel, that turns the base into ``x``."""
    changed = (x != base).any(0).any(0)
    found = [changed.any(axis).nonzero()[:, 0].tolist() or [0] for axis in (1, 0)]
    box = tuple(range(places[0], places[-1] + 1) for places in found)
    return _Patch(box, x[_index(box)])


def _index(box: _Box, origin: Iterable[int] = (0, 0)) -> tuple[Any, ...]:
    """Selects the box from maps whose top left corner lies at ``origin``."""
    return ..., *(slice(span.start - first, span.stop - first) for span, first in zip(box, origin, strict=True))
