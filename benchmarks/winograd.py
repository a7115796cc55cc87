"""Evaluating with PGD-10 on a CPU: with Winograd's convolutions, without them, and in torchattacks."""

from functools import partial
from unittest.mock import patch

import torch
from common import MODELS, arguments, build, header, random_data, row, timed
from torchattacks import PGD

from art_flat import evaluate
from art_flat.runtime.hardware import Hardware

EXAMPLES = {"resnet18": 128, "wrn-28-10": 24, "resnet50": 24}
EPS = 1e-7
"""So small that no example breaks, and every contender takes all its steps."""


def main() -> None:
    options = arguments(__doc__, models=list(EXAMPLES))
    header("Model", "Examples", "With s", "Without s", "torchattacks s")
    for name in options.models:
        classifier, (x, _) = build(name, MODELS[name]), random_data(EXAMPLES[name], MODELS[name])
        y = classifier.predict(x).argmax(1)
        ours = partial(evaluate, classifier, x, y, eps=EPS, attacks="pgd-10-1", checks=False, verbose=False)
        ours(attacks="fgsm")
        with_tiles = timed(ours)
        with patch.object(Hardware, "gains_from_tiles", False):
            without = timed(ours)
        peer = PGD(classifier.model.eval().requires_grad_(False), EPS, EPS / 4, 10)
        row([name, len(x), with_tiles, without, timed(partial(peer, torch.from_numpy(x), torch.from_numpy(y)))])


if __name__ == "__main__":
    main()
