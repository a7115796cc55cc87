"""Models with known answers, and models built to mislead, for the tests of evaluation."""

from functools import cache

import numpy as np
import torch
from support import adam, convnet, load_digit_arrays, trained, wrap
from torch import nn

from art_flat import evaluate


def quiet(classifier, x, y, **options):
    return evaluate(classifier, x, y, **({"verbose": False, "eps": 0.1, "attacks": "apgd"} | options))


def linear_problem(outputs, shape=(12,), count=120, scale=1.0, bounded=True):
    """Points well inside their bounds, labelled by a linear model but for a few."""
    torch.manual_seed(outputs)
    layer = nn.Linear(int(np.prod(shape)), outputs)
    x = (0.3 + 0.4 * torch.rand(count, *shape)) * scale
    with torch.no_grad():
        layer.weight *= 10 / scale
        layer.bias.copy_(-layer.weight @ x.flatten(1).mean(0))
    weight, bias = layer.weight.detach(), layer.bias.detach()
    if outputs == 1:
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
    scores = x.flatten(1) @ weight.T + bias
    y = scores.argmax(1)
    y[:5] = (y[:5] + 1) % len(weight)
    loss = nn.BCEWithLogitsLoss() if outputs == 1 else nn.CrossEntropyLoss()
    bounds = (0, scale) if bounded else None
    classifier = wrap(
        nn.Sequential(nn.Flatten(), layer), loss=loss, input_shape=shape, nb_classes=len(weight), clip_values=bounds
    )

    def exact(eps, norm):
        pulls = (weight[y][:, None] - weight) * torch.as_tensor(eps, dtype=torch.float32).flatten()
        slack = scores.gather(1, y[:, None]) - scores - pulls.norm(1 if norm == "inf" else 2, dim=2)
        return float((slack.scatter(1, y[:, None], 1) > 0).all(1).double().mean())

    return classifier, x.numpy(), y.numpy(), exact


class Around(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda out: out):
        super().__init__()
        self.inner, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.inner(self.before(x)))


def rounded(x):
    return (x * 16).round() / 16


def kinds(report):
    return [warning.kind for warning in report.warnings]


@cache
def hardened():
    """A small robust classifier, and 120 digits."""
    x, y = load_digit_arrays()
    trained(classifier := wrap(convnet(), adam), x, y, epochs=4)
    return classifier, x[:120], y[:120]
