"""Results to standard output; progress and mistakes to standard error."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer
from art_flat_cli.flags import as_flags

from art_flat.errors import InputError, RobustnessWarning, TrainingError

if TYPE_CHECKING:
    from art_flat.compare import Comparison
    from art_flat.evaluation.result import Report
    from art_flat.runs.result import Run
    from art_flat.runs.submitting import Submitted


class _Terminated(KeyboardInterrupt):
    """SIGTERM ends a command as Ctrl-C does."""


def _terminate(number: int, frame: Any) -> NoReturn:
    raise _Terminated


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _with_flags(message: object) -> str:
    """The library names its settings by keyword; here they are flags."""
    from art_flat_cli.app import keywords

    return as_flags(str(message), keywords())


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "Warning: " * (record.levelno == logging.WARNING) + _with_flags(record.getMessage())


@contextmanager
def command(quiet: bool = False, on_interrupt: str = "") -> Iterator[None]:
    """Exit with 2 on a user's mistake, 1 if the work failed, and 128 plus the signal if interrupted."""
    log, handler = logging.getLogger("art_flat"), logging.StreamHandler(sys.stderr)
    level, previous = log.level, signal.signal(signal.SIGTERM, _terminate)
    handler.setFormatter(_Formatter())
    log.addHandler(handler)
    log.setLevel(logging.ERROR if not _leads() else logging.WARNING if quiet else logging.INFO)
    try:
        # The result repeats these, where they are read.
        with warnings.catch_warnings(action="ignore", category=RobustnessWarning):
            warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    except (InputError, TrainingError, OSError) as error:
        if _leads():
            print(f"Error: {_with_flags(error)}", file=sys.stderr)
        mistake = isinstance(
            error, InputError | PermissionError | FileNotFoundError | NotADirectoryError | IsADirectoryError
        )
        raise typer.Exit(2 if mistake else 1) from None
    except KeyboardInterrupt as interrupt:
        print(f"\nStopped. {on_interrupt}", file=sys.stderr)
        raise typer.Exit(143 if isinstance(interrupt, _Terminated) else 130) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
        log.removeHandler(handler)
        log.setLevel(level)


def _emit(text: str, data: Any, as_json: bool) -> None:
    from art_flat.runs.folder import to_json

    if _leads():
        print(to_json(data, indent=2) if as_json else _with_flags(text))


def run(done: "Run", as_json: bool) -> None:
    _emit(str(done), done.to_dict(), as_json)


def gate(shortfalls: list[str]) -> None:
    """Exit with 3 if the results fall short."""
    if shortfalls and _leads():
        print("\n".join(f"Failed: {reason}" for reason in shortfalls), file=sys.stderr)
    if shortfalls:
        raise typer.Exit(3)


def reports(found: "list[Report]", as_json: bool) -> None:
    from art_flat.evaluation.result import class_table, sweep_table

    if len(found) == 1:
        _emit(f"{found[0]}\n\n{class_table(found[0])}", found[0].to_dict(), as_json)
    else:
        _emit("\n\n".join([*map(str, found), sweep_table(found)]), [report.to_dict() for report in found], as_json)


def comparison(done: "Comparison", folder: Path, as_json: bool) -> None:
    where = f"Tables and a page are in {folder}: results.md, .csv, .tex and .html."
    _emit(f"{done.markdown()}\n{where}", done.summary(), as_json)


def submission(done: "Submitted", as_json: bool) -> None:
    lines = [
        f"Wrote {'a DRAFT, with no claim,' if done.draft else done.name} to {done.folder}. Nothing was sent.",
        f"RobustBench's load_model reproduces the clean accuracy of {done.clean:.2%}.",
        *([] if done.draft else [done.ranking or "To see its rank, pass a clone of RobustBench as --records."]),
        *([f"It holds copies of your source files: {', '.join(done.copied)}."] if done.copied else []),
        *(f"To do: {step}" for step in done.to_do),
    ]
    _emit("\n".join(lines), asdict(done) | {"folder": str(done.folder)}, as_json)
