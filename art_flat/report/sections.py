"""One self-contained page from tables and figures. Every piece of text is escaped."""

import base64
import hashlib
import io
import pickle
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from art_flat.runtime.files import write_text

_DRAWN = re.compile(rb'data-source="(\w+)" src="data:image/png;base64,([A-Za-z0-9+/=]+)"')


@dataclass
class Section:
    title: str
    note: str = ""
    figure: partial[Figure] | None = None
    """A plotting function with its data."""
    table: Sequence[Sequence[Any]] = ()
    """The header row, then the others."""
    alerts: Sequence[str] = ()


def write_page(path: Path, title: str, sections: Sequence[Section], *, redraw: bool = True) -> None:
    """Without ``redraw``, figures whose data has not changed are taken from the page that is being replaced."""
    drawn = {} if redraw or not path.exists() else dict(_DRAWN.findall(path.read_bytes()))

    def image(figure: partial[Figure]) -> tuple[str, str]:
        source = hashlib.sha256(pickle.dumps(figure)).hexdigest()[:16]
        return source, drawn.get(source.encode(), b"").decode() or _png(figure())

    pages = jinja2.Environment(loader=jinja2.PackageLoader("art_flat.report", "."), autoescape=True, trim_blocks=True)
    pages.filters["image"] = image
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
