"""Sampling noise in an accuracy."""

import math


def wilson(share: float, count: float, z: float = 1.96) -> tuple[float, float]:
    """The Wilson interval for a proportion; by default the 95% one. It holds near 0 and 1 and for few examples."""
    if count <= 0:
        return 0.0, 1.0
    share = min(max(share, 0.0), 1.0)
    centre = (share + z * z / (2 * count)) / (1 + z * z / count)
    half = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count)) / (1 + z * z / count)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))
