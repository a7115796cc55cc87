"""Catastrophic overfitting: its signals, a detector, and the guard that acts on it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
