"""Image augmentation on whole batches, on the device, with nothing read back to the host."""

from typing import Any

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from art_flat.core.threat import Threat
from art_flat.errors import InputError, refuse, unknown
from art_flat.settings.options import Options

_NAMES = ("crop", "flip", "cutout")


class Augment(Options):
    """Random shifts of up to ``crop`` pixels, mirror images, and a blanked square of side ``cutout``.

    Uncovered and blanked pixels are 0, or the nearest value to it within the input bounds.
    """

    crop: NonNegativeInt = 0
    flip: bool = False
    cutout: NonNegativeInt = 0

    @classmethod
    def of(cls, choice: Any, shape: tuple[int, ...], channels_first: bool = True) -> "Augment | None":
        """From True (crop and flip) or names such as ``"crop+flip"``. Sizes follow the image: 4 and 8 pixels in 32."""
        if not choice or choice == "none":
            return None
        if len(shape) != 3:
            raise InputError(f"augment needs images with a channel axis, but inputs have shape {shape}. Turn it off.")
        if isinstance(choice, Augment):
            return choice
        names = ["crop", "flip"] if choice is True else choice
        names = names.replace(",", " ").replace("+", " ").lower().split() if isinstance(names, str) else names
        if not isinstance(names, list | tuple):
            raise InputError(f"augment must be True, names such as 'crop+flip', or an Augment; not {choice!r}.")
        refuse(unknown("augmentation", name, _NAMES) for name in names if name not in _NAMES)
        side = min(shape[1:] if channels_first else shape[:2])
        return cls(
            crop=max(1, side // 8) * ("crop" in names),
            flip="flip" in names,
            cutout=max(1, side // 4) * ("cutout" in names),
        )

    def __call__(self, x: Tensor, threat: Threat, channels_first: bool = True) -> Tensor:
        images = x if channels_first else x.permute(0, 3, 1, 2)
        count, channels, height, width = images.shape
        rows, columns = (torch.arange(side, device=x.device).expand(count, side) for side in (height, width))
        blank = None
        if self.cutout:
            blank = _band(rows, self.cutout)[:, None, :, None] & _band(columns, self.cutout)[:, None, None, :]
        if self.flip:
            columns = torch.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1), columns)
        if self.crop:
            images = torch.nn.functional.pad(images, [self.crop] * 4)
            shifts = torch.randint(2 * self.crop + 1, (2, count, 1), device=x.device)
            rows, columns = rows + shifts[0], columns + shifts[1]
        source = (rows[:, :, None] * images.shape[3] + columns[:, None, :]).reshape(count, 1, -1)
        images = images.flatten(2).gather(2, source.expand(-1, channels, -1)).view(count, channels, height, width)
        if blank is not None:
            images = images.masked_fill(blank, 0.0)
        return threat.clip(images if channels_first else images.permute(0, 2, 3, 1).contiguous())


def _band(positions: Tensor, size: int) -> Tensor:
    """For each row of positions, a run of ``size`` of them at a random place."""
    count, side = positions.shape
    first = torch.randint(max(1, side - size + 1), (count, 1), device=positions.device)
    return (positions >= first) & (positions < first + size)
