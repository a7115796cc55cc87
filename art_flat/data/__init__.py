"""Named data sets, users' files, augmentation, and the batches that training consumes."""

from typing import TYPE_CHECKING

from art_flat.lazy import lazy_names

if TYPE_CHECKING:
    from art_flat.data.augment import Augment as Augment
    from art_flat.data.images import read_image as read_image
    from art_flat.data.loading import load_data as load_data
    from art_flat.data.splits import Data as Data

_HOMES = {
    "Augment": "augment",
    "Data": "splits",
    "load_data": "loading",
    "read_image": "images",
}
__getattr__, __dir__, __all__ = lazy_names(__name__, _HOMES)
