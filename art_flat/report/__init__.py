"""Plots as matplotlib figures, and the pages that hold them."""

from art_flat.report.geometry import diagnostics
from art_flat.report.plots import (
    plot_accuracy,
    plot_examples,
    plot_loss,
    plot_loss_curve,
    plot_loss_surface,
    plot_signals,
)
from art_flat.report.result_plots import plot_frontier, plot_sweep, plot_tradeoff

__all__ = [
    "diagnostics",
    "plot_accuracy",
    "plot_examples",
    "plot_frontier",
    "plot_loss",
    "plot_loss_curve",
    "plot_loss_surface",
    "plot_signals",
    "plot_sweep",
    "plot_tradeoff",
]
