"""Training and evaluating a grid's cells, each once."""

import hashlib
import json
import logging
import re
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from art_flat.compare.grid import Grid, Row
from art_flat.compare.tables import BALANCED, FILES, Cell, Comparison
from art_flat.errors import Diverged, InputError, RobustnessWarning, refuse, unknown
from art_flat.evaluation.attacks import check_name
from art_flat.evaluation.evaluate import evaluate
from art_flat.evaluation.result import Report
from art_flat.overfitting import diagnose, fgsm_pgd_gap
from art_flat.recipes import merged
from art_flat.runs.config import Config, requested
from art_flat.runs.describing import without_folders
from art_flat.runs.fitting import fit
from art_flat.runs.measuring import Evaluator, as_typed
from art_flat.runs.result import Run
from art_flat.runtime import processes
from art_flat.runtime.files import sole_writer, write_text
from art_flat.runtime.ownership import from_first_release, record, refuse_foreign
from art_flat.runtime.plain import short_hash

log = logging.getLogger("art_flat")


def compare(
    grid: Grid, out: str | Path, *, only: Sequence[str] = (), minutes: float | None = None, verbose: bool = True
) -> Comparison:
    """Run the cells that are not finished, then write the tables and the page into ``out``.

    :param only: Names of the rows to run; the tables show every finished cell.
    :param minutes: Stop after about this long. Running again continues from there.
    """
    rows, folder = grid.expanded(), Path(out)
    names = [row.name.casefold() for row in rows]
    refuse(unknown("row", name, [row.name for row in rows]) for name in only if name.casefold() not in names)
    for column in grid.columns.values():
        check_name(column.attack)
    if processes.launch_size() > 1:
        raise InputError("compare runs in one process. To use several GPUs, start one for each with its own `out`.")
    _adopt_older_tables(folder)
    refuse_foreign(folder / name for name in FILES)
    deadline = time.monotonic() + 60 * minutes if minutes else float("inf")
    # Seeds go round the rows, so that a comparison cut short still has every row.
    digest = cache(_file_digest)
    jobs = [_Job.of(grid, row, seed, folder, digest) for seed in grid.seeds for row in rows]
    with sole_writer(folder):
        try:
            for index, job in enumerate(jobs, 1):
                wanted = not only or job.row.name.casefold() in map(str.casefold, only)
                if wanted and job.result() is None and time.monotonic() < deadline:
                    log.info("Cell %d of %d: %s, seed %d", index, len(jobs), job.row.name, job.settings["seed"])
                    job.run(deadline, verbose)
        finally:
            cells = {row.name: [c for job in jobs if job.row is row and (c := job.result())] for row in rows}
            comparison = Comparison(grid, rows, cells)
            comparison.write(folder)
    return comparison


@dataclass
class _Job:
    grid: Grid
    row: Row
    settings: dict[str, Any]
    folder: Path

    @classmethod
    def of(cls, grid: Grid, row: Row, seed: int, root: Path, digest: Callable[[Path], str]) -> "_Job":
        """A cell's folder is named after its settings, so a changed cell is run afresh and an unchanged one never."""
        own = {**row.settings, "seed": seed}
        settings = merged(*requested(own.pop("recipe", None), own))
        Config(**settings).build_method()
        deciding = {key: value for key, value in settings.items() if key not in ("data_dir", "seed")}
        files = [str(settings.get(key, "")) for key in ("data", "weights", "extra_data")]
        files += [str(settings.get(key, "")).rpartition(":")[0] for key in ("model", "method")]
        stamp = short_hash([deciding, [digest(Path(file)) for file in files if Path(file).is_absolute()]])
        slug = re.sub(r"[^a-z0-9.]+", "-", str(settings.get("method", "run")).rpartition(":")[2].lower())
        return cls(grid, row, settings, root / "cells" / f"{slug}-{stamp}-seed{seed}")

    @property
    def _saved(self) -> Path:
        asked = [self.grid.examples, {name: column.model_dump() for name, column in self.grid.columns.items()}]
        return self.folder / f"cell-{short_hash(asked)}.json"

    def result(self) -> Cell | None:
        return Cell(**json.loads(self._saved.read_bytes())) if self._saved.exists() else None

    def run(self, deadline: float, verbose: bool) -> None:
        try:
            with warnings.catch_warnings(action="ignore", category=RobustnessWarning):
                stop = [lambda _: time.monotonic() > deadline]
                run = fit(out=self.folder, resume=True, extras=False, callbacks=stop, verbose=verbose, **self.settings)
        except Diverged as error:
            log.warning("%s: %s", self.row.name, error)
            cell = Cell({}, None, None, collapsed=True, adapted=[], examples=0)
        else:
            if not run.finished:
                return
            cell = self._measure(run, verbose)
        write_text(self._saved, json.dumps(cell._asdict()))

    def _measure(self, run: Run, verbose: bool) -> Cell:
        test, norm = run.test.split.sample(self.grid.examples), run.config.norm
        reports: dict[float | None, Report] = {}
        for eps in dict.fromkeys(column.eps for column in self.grid.columns.values()):
            reports[eps] = evaluate(
                run.classifier,
                *test,
                eps=run.metadata.eps if eps is None else eps,
                eps_label=as_typed(run.config.eps) if eps is None else None,
                attacks=list(dict.fromkeys(c.attack for c in self.grid.columns.values() if c.eps == eps)),
                checkpoint=self.folder / "evaluation-progress" / f"{short_hash([eps, len(test.y)])}.npz",
                caveats=[*run.warnings, *run.test.caveats],
                left_out=run.test.left_out,
                **Evaluator(run.classifier, run.config, run.metadata, verbose).keywords,
            )
            run.folder.add_evaluation(reports[eps])
        figures, adapted = {"Clean": next(iter(reports.values())).clean}, []
        for name, column in self.grid.columns.items():
            figures[name] = reports[column.eps].by_attack[column.attack.lower()]
            adapted += [name] if column.attack.lower() in reports[column.eps].changes else []
        unreliable = [name for name, column in self.grid.columns.items() if reports[column.eps].unreliable]
        if (own := reports.get(None)) is not None and own.imbalanced:
            figures |= dict(zip(BALANCED, (own.balanced_clean, own.balanced_robust), strict=True))
            unreliable += BALANCED[1:] * own.unreliable
        caveats = [without_folders(warning, run.config) for report in reports.values() for warning in report.warnings]
        reading = fgsm_pgd_gap(run.classifier, *test.sample(1000), eps=run.metadata.eps, norm=norm)
        if None in reports:
            reading = replace(reading, pgd=min(reading.pgd, reports[None].robust))
        collapsed = bool(run.config.build_method().attacks()) and diagnose(reading).grave
        per_epoch = statistics.median(record["seconds"] for record in run.history)
        return Cell(figures, per_epoch, run.training_seconds, collapsed, adapted, len(test.y), unreliable, caveats)


def _adopt_older_tables(folder: Path) -> None:
    """The first release did not list its files. They are known by the page that it wrote with them."""
    if (folder / "cells").is_dir() and from_first_release(folder / FILES[-1]):
        for table in filter(Path.is_file, (folder / name for name in FILES[:-1])):
            record(table, table)


def _file_digest(path: Path) -> str:
    """An edited method or replaced data file makes a new cell. A folder is known by its files' names and sizes."""
    if path.is_dir():
        return short_hash(
            sorted((str(f.relative_to(path)), f.stat().st_size) for f in path.rglob("[!.]*") if f.is_file())
        )
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
