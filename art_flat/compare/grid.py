"""What a comparison runs."""

import itertools
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator

from art_flat.errors import InputError, refuse
from art_flat.recipes import locate, merged, nested, read_toml, tidy_keys
from art_flat.settings.options import Count, Number, Options, Seed

FOLDER = Path(__file__).parent / "grids"
_HEADINGS = {"autoattack": "AutoAttack", "triage": "Triage"}


class Column(Options):
    """An attack, at the row's own radius unless ``eps`` is given."""

    attack: str
    eps: Number | None = None


class Row(NamedTuple):
    name: str
    settings: dict[str, Any]
    published: dict[str, float]


class Grid(Options):
    """Every row, for every combination of the values in ``vary``, on every seed. See docs/compare.md."""

    title: str = "Comparison"
    note: str = ""
    seeds: Annotated[list[Seed], Field(min_length=1)] = [0]
    examples: Count | None = None
    base: dict[str, Any] = {}
    columns: Annotated[dict[str, Column], Field(min_length=1)] = {
        "FGSM": Column(attack="fgsm"),
        "PGD-20": Column(attack="pgd"),
        "Triage": Column(attack="triage"),
    }
    vary: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    rows: list[dict[str, Any]] = []

    @field_validator("columns", mode="before")
    @classmethod
    def _attack_names(cls, columns: Any) -> Any:
        if isinstance(columns, list):
            columns = {_HEADINGS.get(name, name.upper()): name for name in columns}
        if not isinstance(columns, dict):
            return columns
        return {name: {"attack": column} if isinstance(column, str) else column for name, column in columns.items()}

    @classmethod
    def read(cls, name: str | Path | None, **changes: Any) -> "Grid":
        """A shipped grid or the user's file, with changes on top. ``base`` is merged; other keys are replaced."""
        saved = tidy_keys(read_toml(path := locate(name, FOLDER, "grid")), path) if name else {}
        base = merged(tidy_keys(saved.get("base", {}), "[base]"), changes.get("base", {}))
        return cls(**{**saved, **changes, "base": base})

    def expanded(self) -> list[Row]:
        if not self.rows and not self.vary:
            raise InputError("There is nothing to compare. Name a grid, or give `methods` or `vary`.")
        rows = []
        for values in itertools.product(*self.vary.values()):
            varied = dict(zip(self.vary, values, strict=True))
            for given in self.rows or [{}]:
                own = tidy_keys(given, "A row")
                name, published = own.pop("name", own.get("method", "")), own.pop("published", {})
                label = ", ".join(
                    filter(None, [str(name), *(f"{key.rpartition('.')[2]}={value}" for key, value in varied.items())])
                )
                settings = merged(self.base, own, *(nested(key, value) for key, value in varied.items()))
                rows.append(Row(label, settings, published))
        names = [row.name for row in rows]
        refuse(f"Two rows are called {name!r}. Give each its own name." for name in names if names.count(name) > 1)
        return rows
