"""Whole runs from settings to a folder of results: all that the command line does, for Python too."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
