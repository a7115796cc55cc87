from .engine.callbacks import Callback as Callback
from .engine.callbacks import StepInfo as StepInfo
from .engine.callbacks import TensorBoard as TensorBoard
from .engine.muon import Muon as Muon
from .errors import Caveat as Caveat
from .errors import InputError as InputError
from .errors import RobustnessWarning as RobustnessWarning
from .errors import TrainingError as TrainingError
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.evaluate import sweep as sweep
from .loss import AdversarialLoss as AdversarialLoss
from .overfitting.detector import Detector as Detector
from .runs.folder import load as load
from .settings.guard import Guard as Guard
from .settings.radii import Limits as Limits
from .stand_ins import AdversarialTrainerAWPPyTorch as AdversarialTrainerAWPPyTorch
from .stand_ins import AdversarialTrainerFBFPyTorch as AdversarialTrainerFBFPyTorch
from .stand_ins import AdversarialTrainerMadryPGD as AdversarialTrainerMadryPGD
from .stand_ins import AdversarialTrainerTRADESPyTorch as AdversarialTrainerTRADESPyTorch
from .trainers import AdversarialTrainerFLAT as AdversarialTrainerFLAT
from .trainers import AdversarialTrainerHybrid as AdversarialTrainerHybrid
from .trainers import FastAdversarialTrainer as FastAdversarialTrainer

__version__: str
