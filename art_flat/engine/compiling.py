"""Whether ``torch.compile`` would repay its cost on a GPU."""

from art_flat.methods.base import Method

_COST_SECONDS = 35
"""An attack pass and a training pass are compiled apart, at 16 s or more each."""
_LARGE_BATCH = 256
_SAVING, _SMALL_SAVING = 0.4, 0.1
"""The share of a step that compiling saves where the network's passes fill it, and where launches do."""


def repays_compiling(method: Method, batch_size: int, seconds_left: float) -> bool:
    busy = batch_size >= _LARGE_BATCH or any(attack.steps > 2 for attack in method.attacks())
    return seconds_left * (_SAVING if busy else _SMALL_SAVING) >= _COST_SECONDS
