"""A comparison's results as Markdown, CSV, LaTeX and a page. Users' names stay text in each."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from art_flat.compare.grid import Grid, Row
from art_flat.report.page import Section, write_page
from art_flat.report.result_plots import plot_frontier, plot_tradeoff
from art_flat.runtime.ownership import write_own_text
from art_flat.runtime.plain import markdown_text

FILES = ("results.md", "results.csv", "results.tex", "results.html")
BALANCED = ("Balanced clean", "Balanced robust")
"""Further figures of a cell whose classes are imbalanced."""

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "–": "--"}
_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "λ": r"$\lambda$", "ε": r"$\varepsilon$"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


class Cell(NamedTuple):
    """One row on one seed. A run that diverged has no figures."""

    accuracies: dict[str, float]
    seconds_per_epoch: float | None
    seconds: float | None
    collapsed: bool
    adapted: list[str]
    examples: int
    unreliable: Sequence[str] = ()
    """The figures that may overstate robustness."""
    warnings: Sequence[str] = ()

    def figure(self, name: str) -> float | None:
        if name == "Seconds":
            return self.seconds_per_epoch
        return 100 * self.accuracies[name] if name in self.accuracies else None


@dataclass(frozen=True, repr=False)
class Comparison:
    grid: Grid
    rows: list[Row]
    cells: dict[str, list[Cell]]

    @property
    def unfinished(self) -> int:
        return len(self.rows) * len(self.grid.seeds) - sum(map(len, self.cells.values()))

    def summary(self) -> list[dict[str, Any]]:
        """For each row, the mean and sample deviation of each figure over its seeds. Accuracies are in percent."""
        summary = []
        for row in self.rows:
            cells = self.cells[row.name]
            entry: dict[str, Any] = {
                "name": row.name,
                "seeds": len(cells),
                "collapses": sum(c.collapsed for c in cells),
                "unreliable": sorted({name for cell in cells for name in cell.unreliable}),
                "warnings": list(dict.fromkeys(warning for cell in cells for warning in cell.warnings)),
            }
            for name in self._figures():
                values = [value for cell in cells if (value := cell.figure(name)) is not None]
                entry[name] = {
                    "mean": statistics.fmean(values) if values else None,
                    "deviation": statistics.stdev(values) if len(values) > 1 else None,
                    "published": row.published.get(name),
                }
            summary.append(entry)
        return summary

    def table(self) -> list[list[str]]:
        rows = [["Method", *map(self._heading, self._figures()), "Collapses"]]
        for entry in self.summary():
            figures = [
                _shown(**entry[name]) + " (unreliable)" * (name in entry["unreliable"]) for name in self._figures()
            ]
            rows.append([entry["name"], *figures, f"{entry['collapses']}/{entry['seeds']}"])
        return rows

    def caption(self) -> str:
        examples = {cell.examples for cells in self.cells.values() for cell in cells} - {0}
        on = f" on {max(examples):,} test examples" if len(examples) == 1 else ""
        spread = ", mean ± deviation over seeds" if len(self.grid.seeds) > 1 else ""
        parts = [f"Accuracy in percent{on}{spread}. Collapses are out of the seeds run."]
        parts += ["Published figures are in brackets."] if any(row.published for row in self.rows) else []
        parts += [f"{self.unfinished} cells are not finished."] if self.unfinished else []
        return " ".join([*parts, self.grid.note]).strip()

    def warnings(self) -> list[str]:
        return [f"{entry['name']}: {warning}" for entry in self.summary() for warning in entry["warnings"]]

    def markdown(self) -> str:
        rows = [list(map(markdown_text, row)) for row in self.table()]
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
        notes = [self.caption(), *(f"Warning for {warning}" for warning in self.warnings())]
        return "\n\n".join(["\n".join(lines), *map(markdown_text, notes)]) + "\n"

    __repr__ = _repr_markdown_ = markdown

    def latex(self) -> str:
        header, *rows = (
            " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in self.table()
        )
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self._figures()) + 1)}}}"
        return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])

    def csv(self) -> str:
        text, parts = io.StringIO(), ("mean", "deviation", "published")
        names = [f"{self._heading(name)} {part}" for name in self._figures() for part in parts]
        rows: list[list[Any]] = [["Method", "Seeds", "Collapses", *names, "Unreliable"]]
        for entry in self.summary():
            values = [entry[name][part] for name in self._figures() for part in parts]
            counts, doubted = (entry["seeds"], entry["collapses"]), "; ".join(entry["unreliable"])
            rows.append([entry["name"], *counts, *(value and round(value, 4) for value in values), doubted])
        # A spreadsheet would run a cell that starts like a formula.
        csv.writer(text).writerows(
            [re.sub(r"^(?=\s*[=+\-@])", "'", c) if isinstance(c, str) else c for c in r] for r in rows
        )
        return text.getvalue()

    def write(self, folder: Path) -> None:
        for name, text in zip(FILES, (self.markdown(), self.csv(), self.latex()), strict=False):
            write_own_text(folder / name, text)
        sections = [Section("Results", self.caption(), table=self.table(), alerts=self.warnings())]
        own_radius = [name for name, column in self.grid.columns.items() if column.eps is None]
        attack = (own_radius or list(self.grid.columns))[-1]
        clean, robust = BALANCED if self._imbalanced else ("Clean", attack)
        measured = {
            name + " (unreliable)" * any(attack in cell.unreliable for cell in cells): with_figures
            for name, cells in self.cells.items()
            if (with_figures := [cell for cell in cells if robust in cell.accuracies])
        }
        if measured:
            frontier = {
                name: [(c.accuracies[clean], c.accuracies[robust]) for c in cs] for name, cs in measured.items()
            }
            timed = {name: [(c.seconds or 0.0, c.accuracies[attack]) for c in cs] for name, cs in measured.items()}
            note = "One point for each seed."
            sections += [
                Section("The trade-off", note, plot_frontier(frontier, balanced=self._imbalanced)),
                Section("Robustness against training time", note, plot_tradeoff(timed, self._heading(attack))),
            ]
        write_page(folder / FILES[-1], self.grid.title, sections)

    def _figures(self) -> list[str]:
        return [*BALANCED * self._imbalanced, "Clean", *self.grid.columns, "Seconds"]

    @property
    def _imbalanced(self) -> bool:
        return any(BALANCED[0] in cell.accuracies for cells in self.cells.values() for cell in cells)

    def _heading(self, name: str) -> str:
        adapted = any(name in cell.adapted for cells in self.cells.values() for cell in cells)
        return "Seconds/epoch" if name == "Seconds" else name + " (adapted)" * adapted


def _shown(mean: float | None, deviation: float | None, published: float | None) -> str:
    digits = 2 if mean is not None and 0 < mean < 1 else 1
    ours = "–" if mean is None else f"{mean:.{digits}f}" + ("" if deviation is None else f" ± {deviation:.{digits}f}")
    return ours if published is None else f"{ours} ({published:g})"
