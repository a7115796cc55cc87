"""The types of the arguments that many public functions share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from numpy.typing import ArrayLike

from art_flat.settings.radii import Limits

if TYPE_CHECKING:
    from torch import Tensor

type Array = ArrayLike | Tensor
"""A NumPy array, a memory map, a tensor or nested lists."""
type Radius = float | str | Array | Limits
"""One number, text such as ``"8/255"``, a number for each feature, or ``Limits``."""
type Bounds = Sequence[Array] | Array
"""The lowest and the highest input: two numbers, or two arrays with a number for each feature."""
type NormChoice = Literal["inf", "2", "Linf", "L2"] | float
