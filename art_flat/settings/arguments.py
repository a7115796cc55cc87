"""The types of the arguments that many public functions share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, Union

from numpy.typing import ArrayLike

from art_flat.settings.radii import Limits

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = Union[ArrayLike, "Tensor"]
"""A NumPy array, a memory map, a tensor or nested lists."""
Radius: TypeAlias = Union[float, str, Array, Limits]  # noqa: UP007
"""One number, text such as ``"8/255"``, a number for each feature, or ``Limits``."""
Bounds: TypeAlias = Union[Sequence[Array], Array]  # noqa: UP007
"""The lowest and the highest input: two numbers, or two arrays with a number for each feature."""
NormChoice: TypeAlias = Literal["inf", "2", "Linf", "L2"] | float
