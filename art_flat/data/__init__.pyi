from .augment import Augment as Augment
from .loading import load_data as load_data
from .pixels import read_image as read_image
from .splits import Data as Data
