"""The figures of results: accuracy against the radius, against clean accuracy, and against time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from art_flat.evaluation.result import Report, eps_text
from art_flat.report.drawing import by_run, legend_label, panels, plain_text, with_legend
from art_flat.report.outcome import SCALES, Curves, Outcome

Points = Mapping[str, Sequence[tuple[float, float]]]


def curves_in(reports: Sequence[Report]) -> list[list[Report]]:
    """Groups of reports that differ in nothing but the radius, each in rising order of it."""
    groups = defaultdict(list)
    for report in sorted(reports, key=lambda report: report.radius[0]):
        attacks = tuple(report.settings["attacks"])
        groups[report.threat_family, report.radius[1], attacks, report.data_sha256, report.weights_sha256].append(
            report
        )
    return list(groups.values())


def plot_sweep(reports: Sequence[Report] | Mapping[str, Sequence[Report]]) -> Figure:
    """Robust accuracy against the radius as it was typed, with 95% intervals. Each threat model has its own curve."""
    curves = [(name, curve) for _, name, results in by_run(reports) for curve in curves_in(results)]
    units = list(dict.fromkeys((curve[0].threat["norm"], curve[0].radius[1]) for _, curve in curves))
    figure, row = panels(*(("Robust accuracy", f"L{norm} eps" + f" ({unit})" * bool(unit)) for norm, unit in units))
    for index, (name, curve) in enumerate(curves):
        axes, colour = row[units.index((curve[0].threat["norm"], curve[0].radius[1]))], colormaps["tab10"](index % 10)
        radii, last = [report.radius[0] for report in curve], curve[-1]
        what = f"{last.attack_label}, up to {last.threat_label}" + " (unreliable)" * any(r.unreliable for r in curve)
        label = legend_label(name, plain_text(what, 200))
        axes.plot(radii, [report.robust for report in curve], "o-", color=colour, label=label)
        axes.fill_between(radii, *np.transpose([r.interval for r in curve]), color=colour, alpha=0.15, linewidth=0)
        if len(curves) == 1 and len(radii) <= 12:
            axes.set_xticks(radii, [eps_text(radius) for radius in radii])
        axes.set_ylim(0, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return figure


def plot_curves(curves: Curves, outcome: Outcome) -> Figure:
    """The starting and the trained model's accuracy, from no attack to more than the run's radius."""
    after = outcome.after
    radius, unit = after.radius
    by_column = "=" in (after.eps_label or "")
    across = "multiple of the stated limits" if by_column else "eps" + f" ({unit})" * bool(unit)
    figure, (axes,) = panels(("Balanced accuracy" if after.imbalanced else "Accuracy", across))
    lines = [("before", "grey", curves.before, outcome.before), ("after", "tab:blue", curves.after, after)]
    for name, colour, accuracies, report in lines:
        if accuracies and report:
            label = (name if outcome.before else "this model") + " (unreliable)" * report.unreliable
            axes.plot(SCALES, accuracies, "o-", color=colour, label=label)
    axes.axvline(1, color="black", linestyle=":", linewidth=1, label="the threat")
    if by_column:
        ticks = [f"×{scale:g}" for scale in SCALES]
    elif eps_text(radius).endswith("/255"):
        ticks = [f"{scale * radius * 255:.3g}/255" for scale in SCALES]
    else:
        ticks = [f"{scale * radius:.3g}" for scale in SCALES]
    axes.set_xticks(SCALES, ["no attack", *ticks[1:]])
    axes.set_ylim(-0.02, 1.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return with_legend(figure)


def plot_frontier(points: Points, *, balanced: bool = False) -> Figure:
    """Robust against clean accuracy. Each name has its (clean, robust) pairs, such as one a seed."""
    kind = "Balanced accuracy" if balanced else "Accuracy"
    figure = _scatter(points, f"{kind} under attack", f"{kind.lower()} on ordinary inputs")
    figure.axes[0].xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_tradeoff(points: Points, attack: str = "Robust") -> Figure:
    """Accuracy against training time. Each name has its (seconds, accuracy) pairs, such as one a seed."""
    figure = _scatter(points, plain_text(f"{attack} accuracy against training time", 80), "seconds of training")
    (axes,) = figure.axes
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "235" else "")
    return figure


def _scatter(points: Points, title: str, across: str) -> Figure:
    figure, (axes,) = panels((title, across), height=4.8)
    for index, (colour, name, pairs) in enumerate(by_run(points)):
        axes.scatter(*zip(*pairs, strict=True), color=colour, marker="osD^vP"[index // 10 % 6], s=45, label=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return with_legend(figure)
