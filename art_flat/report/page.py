"""One self-contained page from tables and figures. Every piece of text is escaped."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from art_flat.runtime.ownership import SIGNATURE, replacing_own, write_own_text


@dataclass
class Section:
    title: str
    note: str = ""
    figure: Figure | None = None
    table: Sequence[Sequence[Any]] = ()
    """The header row, then the others."""
    alerts: Sequence[str] = ()
    statements: Sequence[tuple[str, str]] = ()
    """Sentences, each under a short label."""


def write_page(path: Path, title: str, sections: Sequence[Section], details: Sequence[Section] = ()) -> None:
    """``sections`` are for every reader; ``details`` follow under a heading of their own."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader("art_flat.report", "."), autoescape=True, trim_blocks=True)
    pages.filters["png"] = _png
    template = pages.get_template("page.jinja")
    write_own_text(path, template.render(title=title, sections=sections, details=details, signature=SIGNATURE))


def save_figure(figure: Figure, path: Path) -> None:
    with replacing_own(path) as scratch, _any_alphabet():
        figure.savefig(scratch, metadata={"Creator": SIGNATURE})


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    with _any_alphabet():
        figure.savefig(image, format="png", dpi=110)
    return base64.b64encode(image.getvalue()).decode()


@contextmanager
def _any_alphabet() -> Iterator[None]:
    """Matplotlib's font lacks some letters. The tables show such names in the browser's own fonts."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield
