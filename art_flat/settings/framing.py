"""How images are scaled and cropped for a network."""

from typing import Literal

from art_flat.settings.options import Count, Options


class Framing(Options):
    """Scale an image, then cut out its centre. Files are framed as they are read; other inputs, inside the model.

    :param resize: The shorter side, which keeps the image's proportions; or a height and a width.
    :param crop: The height and width that the network sees.
    """

    resize: Count | tuple[Count, Count]
    crop: tuple[Count, Count]
    filter: Literal["bilinear", "bicubic"] = "bicubic"

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """An image's size before the crop."""
        if not isinstance(self.resize, int):
            return max(self.resize[0], self.crop[0]), max(self.resize[1], self.crop[1])
        shorter = min(height, width)
        return max(self.resize * height // shorter, self.crop[0]), max(self.resize * width // shorter, self.crop[1])

    def for_side(self, side: int) -> "Framing":
        """The same view of an image, at another resolution."""

        def scaled(length: int) -> int:
            return max(1, round(length * side / min(self.crop)))

        resize = scaled(self.resize) if isinstance(self.resize, int) else tuple(map(scaled, self.resize))
        return Framing(resize=resize, crop=tuple(map(scaled, self.crop)), filter=self.filter)
