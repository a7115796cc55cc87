"""Each method's step beside the time that its network passes take in bare torch."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from common import DEVICE, MODELS, arguments, build, header, random_data, row, timed
from torch.nn.functional import cross_entropy, dropout

from art_flat import FastAdversarialTrainer
from art_flat.methods import METHODS

SINGLE, MULTI = {"attack": 1, "train": 1, "update": 1}, {"attack": 10, "train": 1, "update": 1}
JOINT = {"attack": 1, "train×3": 1, "update": 1}
PASSES: dict[str, dict[str, float]] = {
    "standard": {"train": 1, "update": 1},
    **dict.fromkeys(["fgsm", "fast", "nfgsm"], SINGLE),
    "dropout-schedule": {"attack+dropout": 1, "train+dropout": 1, "update": 1},
    **dict.fromkeys(["flat", "flat-trades"], JOINT),
    **dict.fromkeys(["pgd", "pgd-corner", "pgd-large"], MULTI),
    "hybrid": {"attack": 11 / 3, "train": 1, "update": 1},
    "stable": SINGLE | {"forward": 2},
    "free": {"train+input": 8, "update": 8},
    "yopo": {"train": 5, "first layer": 20, "update": 1},
    "gradalign": SINGLE | {"double": 1},
    "llr": {"attack": 2, "train": 1, "double": 1, "update": 1},
    "liet": {"attack": 1, "forward": -1, "train+input": 1, "train": 1, "update": 1},
    "elle": SINGLE | {"train×3": 1},
    "flat-quick": SINGLE,
    "mart": {"attack": 10, "train×2": 1, "update": 1},
    "trades": {"forward": 1, "attack": 10, "train×2": 1, "update": 1},
}


def bare_passes(model_name: str, size: int, **settings: int) -> dict[str, Callable[[], object]]:
    """In the layout and precision that the trainer would choose."""
    classifier = build(model_name, MODELS[model_name], **settings)
    model = classifier.model.to(memory_format=torch.channels_last).train()
    x, y = (torch.from_numpy(part).to(DEVICE) for part in random_data(size, MODELS[model_name]))
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    batches = {copies: (torch.cat([x] * copies), y.repeat(copies)) for copies in (1, 2, 3)}
    first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear))

    def loss(inputs: torch.Tensor, labels: torch.Tensor = y, half: bool = DEVICE == "cuda") -> torch.Tensor:
        with torch.autocast(DEVICE, enabled=half):
            return cross_entropy(model(inputs), labels)

    def leaf() -> torch.Tensor:
        return x.detach().requires_grad_()

    def double() -> None:
        torch.autograd.grad(loss(point := leaf(), half=False), point, create_graph=True)[0].square().sum().backward()

    def with_dropout(work: Callable[[], object]) -> None:
        with ExitStack() as hooks:
            for layer in (layer for layer in model.modules() if isinstance(layer, torch.nn.ReLU)):
                hooks.enter_context(layer.register_forward_hook(lambda _, inputs, output: dropout(output, 0.3)))
            work()

    passes = {
        "forward": torch.no_grad()(lambda: loss(x)),
        "attack": lambda: torch.autograd.grad(loss(point := leaf()), point),
        "first layer": lambda: torch.autograd.grad(out := first(point := leaf()), point, out),
        "train": lambda: loss(x).backward(),
        "train+input": lambda: loss(leaf()).backward(),
        "train×2": lambda: loss(*batches[2]).backward(),
        "train×3": lambda: loss(*batches[3]).backward(),
        "double": double,
        "update": classifier.optimizer.step,
    }
    return passes | {f"{kind}+dropout": partial(with_dropout, passes[kind]) for kind in ("attack", "train")}


def main() -> None:
    gpu = DEVICE == "cuda"
    options = arguments(
        __doc__, model="resnet18", width=64 if gpu else 16, batch_size=128 if gpu else 64, methods=list(METHODS)
    )
    passes = bare_passes(options.model, options.batch_size, width=options.width)
    header("Method", "Passes", "ms a step", "ms of passes", "Ratio")
    for name in options.methods:
        batches = 30 if gpu or name == "hybrid" else 3
        x, y = random_data(batches * options.batch_size, MODELS[options.model])
        classifier = build(options.model, MODELS[options.model], width=options.width, lr=1e-4)
        trainer, bare = (
            FastAdversarialTrainer(
                classifier, name, eps=8 / 255, guard=None, precision="auto" if gpu else "float32", seed=0, verbose=False
            ),
            [],
        )

        def time_passes(_: object, counts: dict[str, float] = PASSES[name], bare: list[float] = bare) -> None:
            """After each epoch, so that both sides meet the same machine."""
            bare.append(sum(count * min(timed(passes[kind]) for _ in range(2)) for kind, count in counts.items()))

        trainer.fit(x, y, options.batch_size, 5, callbacks=[time_passes])
        step = statistics.median(record["seconds"] for record in trainer.history[1:]) / batches
        expected = statistics.median(bare[1:])
        counts = ", ".join(f"{count:.3g} {kind}" for kind, count in PASSES[name].items() if kind != "update")
        row([name, counts, 1000 * step, 1000 * expected, step / expected])


if __name__ == "__main__":
    main()
