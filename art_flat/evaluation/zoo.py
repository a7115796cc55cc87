"""Where users find ``import_robustbench``."""

from art_flat.evaluation.robustbench.zoo import import_robustbench

__all__ = ["import_robustbench"]
