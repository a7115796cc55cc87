"""Fast adversarial training for ART, guarded against catastrophic overfitting."""

import lazy_loader

__version__ = "0.1.0"

# Names load on first use: torch and ART take seconds to import, and the command line must answer --help without them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
