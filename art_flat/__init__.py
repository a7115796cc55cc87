"""Fast adversarial training for ART, guarded against catastrophic overfitting."""

from typing import TYPE_CHECKING

from art_flat.lazy import lazy_names

if TYPE_CHECKING:
    from art_flat.engine.callbacks import Callback as Callback
    from art_flat.engine.callbacks import TensorBoard as TensorBoard
    from art_flat.engine.muon import Muon as Muon
    from art_flat.errors import InputError as InputError
    from art_flat.errors import RobustnessWarning as RobustnessWarning
    from art_flat.errors import TrainingError as TrainingError
    from art_flat.evaluation.evaluate import evaluate as evaluate
    from art_flat.evaluation.evaluate import sweep as sweep
    from art_flat.overfitting.detector import Detector as Detector
    from art_flat.overfitting.guard import Guard as Guard
    from art_flat.runs.folder import load as load
    from art_flat.trainers import AdversarialTrainerFLAT as AdversarialTrainerFLAT
    from art_flat.trainers import AdversarialTrainerHybrid as AdversarialTrainerHybrid
    from art_flat.trainers import FastAdversarialTrainer as FastAdversarialTrainer

__version__ = "0.1.0"

# Names load on first use: torch and ART take seconds to import, and the command line must answer --help without them.
_HOMES = {
    "AdversarialTrainerFLAT": "trainers",
    "AdversarialTrainerHybrid": "trainers",
    "Callback": "engine.callbacks",
    "Detector": "overfitting.detector",
    "FastAdversarialTrainer": "trainers",
    "Guard": "overfitting.guard",
    "InputError": "errors",
    "Muon": "engine.muon",
    "RobustnessWarning": "errors",
    "TensorBoard": "engine.callbacks",
    "TrainingError": "errors",
    "evaluate": "evaluation.evaluate",
    "load": "runs.folder",
    "sweep": "evaluation.evaluate",
}
__getattr__, __dir__, __all__ = lazy_names(__name__, _HOMES)
