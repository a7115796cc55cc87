from .config import Config as Config
from .evaluating import evaluate_target as evaluate_target
from .fitting import fit as fit
from .folder import RunFolder as RunFolder
from .folder import load as load
from .reporting import write_report as write_report
from .submitting import submit as submit
