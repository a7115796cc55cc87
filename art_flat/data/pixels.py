"""One image file as 8-bit RGB pixels."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from art_flat.errors import InputError
from art_flat.settings.framing import Framing

_USUAL_DEPTHS = (8, 10, 12, 14, 16)


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({error}). Remove or replace it.") from error


def read_image(
    path: str | Path, size: tuple[int, int], *, framing: Framing | None = None, white_level: float | None = None
) -> np.ndarray:
    """An image as training sees it: upright, RGB over white, scaled and cropped to (height, width); uint8 HWC.

    :param framing: A pretrained model's own way of scaling and cropping, which is used if it gives this size.
    :param white_level: The value of white in an image of floats or of over 8 bits. By default it follows from the
        image's brightest pixel. ``art_flat.runs.read_images`` takes both from a run.
    """
    return decode(path, size, framing, lambda: white_level or common_white_level([path]))


def decode(
    path: str | Path, size: tuple[int, int], framing: Framing | None, white: Callable[[], float], strict: bool = True
) -> np.ndarray:
    """``white`` is asked only for a deep image. Unless ``strict``, values that do not fit it are clipped."""
    framing = framing if framing is not None and framing.crop == tuple(size) else None
    with opened(path) as image:
        deep_colour = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", [])[:1])
        if framing is None:
            image.draft(None, (2 * max(size),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I") or (image.mode == "F" and strict):
            image = _eight_bits(np.asarray(image), white(), path, strict)
        # Pillow keeps only the high byte of 16-bit colour, in which a 12-bit picture is all but black.
        elif strict and deep_colour and 0 < np.asarray(image)[..., :3].max() < 16:
            raise InputError(f"{path} has 12-bit colour in a 16-bit file. Scale it to the full range, or to 8 bits.")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        if framing is not None:
            height, width = framing.resized(image.height, image.width)
            top, left = (height - size[0]) // 2, (width - size[1]) // 2
            image = image.resize((width, height), Image.Resampling[framing.filter.upper()])
            image = image.crop((left, top, left + size[1], top + size[0]))
        elif image.size != size[::-1]:
            image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
        return np.asarray(image)


def _eight_bits(values: np.ndarray, white: float, path: str | Path, strict: bool) -> Image.Image:
    # Resampling leaves floats a little outside their range.
    if strict and not -0.1 * white <= values.min() <= values.max() <= 1.5 * white:
        raise InputError(
            f"The pixels of {path} run from {values.min():g} to {values.max():g}, outside the range from 0 (black) to "
            f"{white:g} (white). Rescale the images, or pass them as an .npz file, whose values are kept."
        )
    return Image.fromarray((values / (white / 255)).round().clip(0, 255).astype(np.uint8))


def common_white_level(paths: Iterable[str | Path]) -> float:
    """One white for all deep images, so that a dark one stays dark: 1, or the top of the least bit depth that fits."""
    brightest: dict[bool, float] = {}
    for path in paths:
        with opened(path) as image:
            if image.mode[0] in "IF":
                is_float = image.mode == "F"
                brightest[is_float] = max(brightest.get(is_float, 0.0), float(np.nan_to_num(np.asarray(image)).max()))
    levels = {_white_for(top) for top in brightest.values()}
    if len(levels) > 1:
        raise InputError("Some images hold floats and others whole numbers, on different scales. Convert one kind.")
    return max(levels, default=1.0)


def _white_for(top: float) -> float:
    if top <= 1.5:
        return 1.0
    bits = math.ceil(math.log2(top + 1))
    return 2.0 ** (bits if bits < 8 else next((depth for depth in _USUAL_DEPTHS if depth >= bits), bits)) - 1
