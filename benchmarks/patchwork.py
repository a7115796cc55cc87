"""Square on a CPU, with patches and without. Its schedule of window sizes is squeezed into fewer queries."""

from functools import partial
from typing import Any
from unittest.mock import patch

from common import MODELS, arguments, build, header, random_data, row
from pyautoattack.square import SquareAttack
from triage import spent

from art_flat import evaluate
from art_flat.evaluation.attacks import autoattack
from art_flat.runtime.hardware import Hardware

EXAMPLES = {"resnet18": 32, "wrn-28-10": 8, "resnet50": 8}
EPS = 1e-5
"""So small that no example breaks, and every query is made."""


def main() -> None:
    options = arguments(__doc__, models=list(EXAMPLES), queries=100)
    (standard,) = autoattack.square_stage.__defaults__
    window = SquareAttack.p_selection

    def squeezed(attack: Any, query: int) -> float:
        attack.rescale_schedule = False
        return window(attack, query * standard // options.queries)

    SquareAttack.p_selection, autoattack.square_stage.__defaults__ = squeezed, (options.queries,)
    header("Model", "Examples", "With s", "Without s")
    for name in options.models:
        classifier, (x, _) = build(name, MODELS[name]), random_data(EXAMPLES[name], MODELS[name])
        y = classifier.predict(x).argmax(1)
        ours = partial(evaluate, classifier, x, y, eps=EPS, attacks="square", checks=False, verbose=False)
        ours(attacks="fgsm")
        with_patches = spent(ours)[1]
        with patch.object(Hardware, "gains_from_patches", False):
            row([name, len(x), with_patches, spent(ours)[1]])


if __name__ == "__main__":
    main()
