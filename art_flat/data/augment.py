"""Image augmentation on whole batches, on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from art_flat.core.criterion import probabilities
from art_flat.core.threat import Threat
from art_flat.errors import InputError
from art_flat.runtime.plain import stable_repr
from art_flat.settings.augment import augment_names
from art_flat.settings.options import Options


class Augment(Options):
    """The built-in augmentations. Each image gets its own random draw, and nothing is read back to the host.

    Uncovered and blanked pixels are 0, or the nearest value to it within the input bounds.

    :param crop: Shift the image by up to this many pixels.
    :param flip: Mirror half of the images.
    :param cutout: Blank a square of this side.
    :param cutmix: Paste in a patch of another image, and mix the labels by area (Yun et al., arXiv:1905.04899).
    """

    crop: NonNegativeInt = 0
    flip: bool = False
    cutout: NonNegativeInt = 0
    cutmix: bool = False

    @classmethod
    def of(cls, choice: Any, shape: tuple[int, ...], channels_first: bool = True) -> "Augment | None":
        """From True (crop and flip) or names such as ``"crop+flip"``. Sizes follow the image: 4 and 8 pixels in 32."""
        names = [] if isinstance(choice, Augment) else augment_names(choice)
        if not names and not isinstance(choice, Augment):
            return None
        if len(shape) != 3:
            raise InputError(f"`augment` needs images with a channel axis, but inputs have shape {shape}. Turn it off.")
        if isinstance(choice, Augment):
            return choice
        side = min(shape[1:] if channels_first else shape[:2])
        return cls(
            crop=max(1, side // 8) * ("crop" in names),
            flip="flip" in names,
            cutout=max(1, side // 4) * ("cutout" in names),
            cutmix="cutmix" in names,
        )

    def __call__(self, x: Tensor, threat: Threat, channels_first: bool = True) -> Tensor:
        """The changes that leave labels as they are."""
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


@dataclass
class Augmentation:
    """A built-in or a user's transform, as a function from a batch and its labels to new ones."""

    transform: Augment | Callable[[Tensor, Tensor], Any]
    classes: int
    threat: Threat
    channels_first: bool
    _range_checked: bool = False

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph may hold it. torchvision draws on the host, and a graph would repeat one draw."""
        return isinstance(self.transform, Augment)

    def describe(self) -> Any:
        """Plain values that identify the transform."""
        if isinstance(self.transform, Augment):
            return self.transform.model_dump()
        return stable_repr(self.transform)

    def __call__(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(self.transform, Augment):
            x, y = self._users(self.transform, self._to_channels_first(x), y)
            return self._within_bounds(self._from_channels_first(x)), y
        x = self.transform(x, self.threat, self.channels_first)
        if self.transform.cutmix:
            x, y = _cutmix(self._to_channels_first(x), probabilities(y, self.classes))
            x = self._from_channels_first(x)
        return x, y

    def _to_channels_first(self, x: Tensor) -> Tensor:
        return x if self.channels_first or x.ndim != 4 else x.permute(0, 3, 1, 2)

    def _from_channels_first(self, x: Tensor) -> Tensor:
        return x if self.channels_first or x.ndim != 4 else x.permute(0, 2, 3, 1).contiguous()

    def _users(self, transform: Callable[[Tensor, Tensor], Any], x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        contract = "`augment` must take a batch and its labels and return both, as torchvision's v2 transforms do"
        try:
            result = transform(x, y)
        except (TypeError, ValueError) as error:
            raise InputError(f"{contract}, but: {error}") from error
        if not isinstance(result, tuple | list) or [isinstance(part, Tensor) for part in result] != [True, True]:
            raise InputError(f"{contract}.")
        new_x, new_y = (part.as_subclass(Tensor) for part in result)
        if new_x.shape != x.shape or new_y.shape not in [(len(x),), (len(x), self.classes)]:
            raise InputError(
                f"`augment` turned inputs of shape {tuple(x.shape)} into {tuple(new_x.shape)}, with labels of shape "
                f"{tuple(new_y.shape)}. It must keep the inputs' shape, and the {self.classes} classes."
            )
        return new_x.float(), new_y

    def _within_bounds(self, x: Tensor) -> Tensor:
        """Noise and resampling overshoot a little. Normalising moves most values out, and clipping would hide that."""
        clipped = self.threat.clip(x)
        if not self._range_checked and (x - clipped).abs().mean() > 0.1 * (clipped.max() - clipped.min()):
            raise InputError(
                "`augment` moves the inputs far outside clip_values. It works on raw inputs, so normalise in the "
                "model or in the classifier's preprocessing instead."
            )
        self._range_checked = True
        return clipped


def augmentation(
    choice: Any, shape: tuple[int, ...], classes: int, threat: Threat, channels_first: bool = True
) -> Augmentation | None:
    """From names, an ``Augment``, or a function of a batch and its labels, such as a torchvision v2 transform."""
    users = callable(choice) and not isinstance(choice, Augment)
    transform = choice if users else Augment.of(choice, shape, channels_first)
    return None if transform is None else Augmentation(transform, classes, threat, channels_first)


def _band(positions: Tensor, size: int) -> Tensor:
    """For each row of positions, a run of ``size`` of them at a random place."""
    count, side = positions.shape
    first = torch.randint(max(1, side - size + 1), (count, 1), device=positions.device)
    return (positions >= first) & (positions < first + size)


def _cutmix(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each image takes a patch from the one before it. The patch's area is uniform, before the edges cut it."""
    extent, *centres = torch.rand(3, len(images), 1, device=images.device)
    rows, columns = (
        ((torch.arange(side, device=images.device) + 0.5) / side - centre).abs() < extent.sqrt() / 2
        for side, centre in zip(images.shape[2:], centres, strict=True)
    )
    patch = rows[:, None, :, None] & columns[:, None, None, :]
    share = patch.flatten(1).float().mean(1, keepdim=True)
    return torch.where(patch, images.roll(1, 0), images), torch.lerp(labels, labels.roll(1, 0), share)
