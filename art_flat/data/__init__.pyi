from .augment import Augment as Augment
from .images import read_image as read_image
from .loading import load_data as load_data
from .splits import Data as Data
