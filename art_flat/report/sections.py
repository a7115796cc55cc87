"""One self-contained page from tables and figures. Every piece of text is escaped."""

import base64
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from art_flat.files import write_text


@dataclass
class Section:
    title: str
    note: str = ""
    figure: Figure | None = None
    table: Sequence[Sequence[Any]] = ()
    """The header row, then the others."""
    alerts: Sequence[str] = ()


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("art_flat.report", "."), autoescape=True, trim_blocks=True)
    pages.filters["png"] = _png
    write_text(path, pages.get_template("page.jinja").render(title=title, sections=sections))


def _png(figure: Figure) -> str:
    image = io.BytesIO()
    with warnings.catch_warnings():
        # The tables show such names in the browser's own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.set_dpi(110)
        # savefig would draw it twice.
        FigureCanvasAgg(figure).print_png(image, pil_kwargs={"compress_level": 3})
    return base64.b64encode(image.getvalue()).decode()
