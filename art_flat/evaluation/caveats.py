"""The kinds of caveat that an evaluation raises."""

from art_flat.errors import Caveat

ZERO_GRADIENTS = "zero-gradients"
MASKED_GRADIENTS = "masked-gradients"
BLACK_BOX = "black-box"
ONE_STEP = "one-step"
HUGE_RADIUS = "huge-radius"
RANDOMISED = "randomised"
PROBABILITIES = "probabilities"
CONSTANT = "constant"
OUTSIDE_THREAT = "outside-threat"
POSTPROCESSING = "postprocessing"
OTHER = "other"

UNRELIABLE = {ZERO_GRADIENTS, MASKED_GRADIENTS, BLACK_BOX, ONE_STEP, HUGE_RADIUS, RANDOMISED}
"""With any of these, the robust accuracy is probably too high."""

_FORMAT_1_PHRASES = {
    "Gradients are zero or masked": ZERO_GRADIENTS,
    "black-box": BLACK_BOX,
    "One-step FGSM beat PGD": ONE_STEP,
    "does not fall to chance": HUGE_RADIUS,
    "The outputs are randomised": RANDOMISED,
    "probabilities in place of logits": PROBABILITIES,
    "majority-class predictor": CONSTANT,
    "went outside the threat model": OUTSIDE_THREAT,
    "postprocessing defences": POSTPROCESSING,
}


def from_format_1(sentence: str) -> Caveat:
    """Format 1 saved warnings without their kinds, in wordings that no longer change."""
    return Caveat(next((kind for phrase, kind in _FORMAT_1_PHRASES.items() if phrase in sentence), OTHER), sentence)


def as_caveat(text: str) -> Caveat:
    return text if isinstance(text, Caveat) else Caveat(OTHER, text)
