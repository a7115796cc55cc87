"""The optimizer and learning-rate schedule that a run's settings name."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

from art_flat.engine.muon import Muon
from art_flat.runs.config import Config
from art_flat.runs.defaults import starts_from_weights


def optimizer_for(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    lr, momentum, decay = config.lr, config.momentum, config.weight_decay
    assert lr is not None and momentum is not None and decay is not None
    if config.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), lr, momentum, weight_decay=decay)
    if config.optimizer == "muon":
        # The other layers' rate keeps its proportion to the kernels'. They take plain SGD steps, which diverge at
        # that rate on small batches. A run of format 1 must resume at the rate that it began with.
        rest = lr * 0.2 / 0.07 * (min(1, config.batch_size / 256) if config.format > 1 else 1)
        return Muon(
            model.parameters(),
            lr,
            momentum=momentum,
            rescale=not starts_from_weights(dict(config)),
            other_lr=rest,
            weight_decay=decay,
        )
    kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    return kind(model.parameters(), lr, (momentum, 0.999), weight_decay=decay)


def rate_curve(config: Config, steps_per_epoch: int) -> Callable[[int], float]:
    """The share of the peak rate at each step. Each extension of a finished run follows the schedule afresh."""
    ends = [epochs * steps_per_epoch for epochs in (0, *config.extended_from, config.epochs) if epochs <= config.epochs]
    spans = list(pairwise(sorted(set(ends))))

    def share(step: int) -> float:
        first, end = next((span for span in spans if step < span[1]), spans[-1])
        return _share(config, step - first, end - first, steps_per_epoch)

    return share


def _share(config: Config, step: int, total: int, steps_per_epoch: int) -> float:
    if config.schedule == "constant":
        return 1.0
    if config.schedule == "step":
        return 0.1 ** sum(step >= round(milestone * total) for milestone in config.milestones)
    if config.schedule == "cosine":
        cycle = config.cycle_epochs * steps_per_epoch if config.cycle_epochs else total
        return (1 + math.cos(math.pi * step / cycle)) / 2
    peak, middle = 0.5 if config.schedule == "one-cycle" else config.warmup, (step + 0.5) / total
    return max(0.0, middle / peak if middle < peak else (1 - middle) / (1 - peak))
