"""Harden a model with the default settings, beside a hand-written PGD-3 loop that starts from the same weights.

The data is a subset of CIFAR-10, scaled up for the pretrained networks. The starting model is the small CNN after
ordinary training, or a pretrained network with a head fitted to the subset. The loop uses torchattacks' PGD with AdamW
and a one-cycle schedule, once for each of --rates. Seconds are processor time; ours include finding the rate, the
guard, validation and the comparison with the starting model. The final evaluation is left out of both.
"""

import copy
import tempfile
import time
from pathlib import Path

import torch
import torchattacks
from common import arguments
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

from art_flat import evaluate, runs
from art_flat.data import load_data
from art_flat.data.examples import Examples
from art_flat.data.reading import Split
from art_flat.models.architectures import Normalized
from art_flat.runs.hardening import fit_new_head
from art_flat.settings.options import number

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Logits(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).logits


def network(name: str) -> nn.Module:
    if name == "cnn":
        shapes = [(3, 32, 2), (32, 64, 2), (64, 64, 1), (64, 128, 2)]
        layers = [(nn.Conv2d(i, o, 3, stride, 1, bias=False), nn.BatchNorm2d(o), nn.ReLU()) for i, o, stride in shapes]
        return nn.Sequential(*sum(layers, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=10)
    from transformers import AutoModelForImageClassification

    return Logits(AutoModelForImageClassification.from_pretrained(name, num_labels=10, ignore_mismatched_sizes=True))


def loop(model: nn.Module, x: Tensor, y: Tensor, *, eps: float, rate: float, epochs: int, batch_size: int) -> None:
    """What a practitioner would write; with an ``eps`` of 0, ordinary training."""
    attack = torchattacks.PGD(model, eps, eps / 2, steps=3)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * (len(x) // batch_size))
    model.train()
    for _ in range(epochs):
        for rows in torch.randperm(len(x))[: len(x) // batch_size * batch_size].split(batch_size):
            loss = cross_entropy(model(attack(x[rows], y[rows]) if eps else x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()


def main() -> None:
    options = arguments(
        __doc__, data="cifar10", model="cnn", side=32, train=5000, test=500, eps="8/255", attack="apgd",
        rates=[0.005, 0.015], epochs=10, batch_size=64, sides=["ours", "loop"],
    )  # fmt: skip
    data, eps = load_data(options.data, validation=0), number(options.eps)
    (x, y), (x_test, y_test) = (
        (interpolate(torch.from_numpy(part.x[:]), options.side, mode="bicubic").clamp(0, 1), torch.from_numpy(part.y))
        for part in (data.train.subset(slice(options.train)), data.test.subset(slice(options.test)))
    )
    torch.manual_seed(0)
    net = network(options.model)
    start = Normalized(net, MEAN, STD, 3)
    if options.model == "cnn":
        loop(start, x, y, eps=0, rate=0.003, epochs=12, batch_size=64)
    else:
        fit_new_head(start, Split(Examples.of(x), y.numpy()), 10, balanced=False)

    def show(name: str, model: nn.Module, seconds: float) -> None:
        report = evaluate(model.eval(), x_test, y_test, eps=eps, attacks=[options.attack], checks=False, verbose=False)
        print(f"| {name} | {seconds:.0f} | {100 * report.clean:.1f} | {100 * report.robust:.1f} |", flush=True)

    print(f"| {options.model} | Seconds | Clean | {options.attack} |\n|---|---|---|---|")
    show("Starting model", start, 0)
    if "ours" in options.sides:
        with tempfile.TemporaryDirectory() as scratch:
            splits, began = {"train": (x, y), "test": (x_test, y_test)}, time.process_time()
            run = runs.fit(
                data=splits, model=net, mean=MEAN, std=STD, eps=eps, out=Path(scratch), extras=False, verbose=False
            )
            seconds, guarded = time.process_time() - began, sum(record["guard_steps"] for record in run.history)
            show(f"art-flat, rate {run.config.lr:g}, {guarded} guarded steps", run.classifier.model, seconds)
    for rate in options.rates if "loop" in options.sides else ():
        model, began = copy.deepcopy(start), time.process_time()
        loop(model, x, y, eps=eps, rate=rate, epochs=options.epochs, batch_size=options.batch_size)
        show(f"PGD-3 loop, rate {rate:g}", model, time.process_time() - began)


if __name__ == "__main__":
    main()
