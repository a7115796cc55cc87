"""Grids, their tables, and the shipped ones."""

import csv
import statistics
from pathlib import Path

import numpy as np
import pytest
from support import cli, cli_json, refusal

from art_flat.compare import Grid
from art_flat.compare.grid import FOLDER
from art_flat.evaluation.attacks import check_name
from art_flat.recipes import shipped
from art_flat.runs import RunFolder
from art_flat.runs.config import requested
from art_flat.runs.defaults import resolve

GRID = """
seeds = [0, 1]
examples = 100
[base]
model = "mlp"
epochs = 2
guard = "none"
[columns]
FGSM = "fgsm"
Wide = { attack = "pgd-3:0.1", eps = 0.2 }
[[rows]]
name = "=SUM(A1) | <b>50%_</b>"
method = "flat"
published = { Clean = 82.27 }
[[rows]]
method = "standard"
"""


@pytest.mark.pictures
def test_a_grid_runs_once_and_writes_its_tables(monkeypatch):
    Path("grid.toml").write_text(GRID)
    assert "2 cells are not finished" in cli("compare", "grid.toml", "--only", "standard").stdout
    flat, standard = cli_json("compare", "grid.toml")
    out = Path("comparisons/grid")
    reports = [RunFolder(path).evaluations() for path in out.glob("cells/flat-*")]
    values = [100 * report[0].by_attack["fgsm"] for report in reports]
    assert (flat["FGSM"]["mean"], flat["FGSM"]["deviation"]) == pytest.approx(
        (statistics.mean(values), statistics.stdev(values))
    )
    assert [report.eps for report in reports[0]] == [0.1, 0.2] and flat["Wide"]["mean"] > standard["Wide"]["mean"]
    assert r"=SUM(A1) \| \<b\>50%\_\</b\>" in (markdown := (out / "results.md").read_text()) and "(82.27)" in markdown
    assert r"50\%\_" in (out / "results.tex").read_text() and "<b>" not in (out / "results.html").read_text()
    row = next(csv.DictReader((out / "results.csv").read_text().splitlines()))
    assert row["Method"].startswith("'=") and float(row["FGSM mean"]) == pytest.approx(flat["FGSM"]["mean"], abs=1e-3)
    monkeypatch.setattr("art_flat.compare.running.fit", lambda **_: pytest.fail("a finished cell ran again"))
    assert cli_json("compare", "grid.toml") == [flat, standard]


def test_a_grid_from_flags_counts_collapses():
    common = [
        "--model",
        "mlp",
        "--eps",
        0.3,
        "--attacks",
        "pgd",
        "--guard",
        "none",
        "--epochs",
        30,
        "--set",
        "model.width=96",
    ]
    rows = cli_json("compare", "--methods", "fgsm", "--vary", "lr=0.01,1e30", *common)
    assert [(row["name"], row["collapses"]) for row in rows] == [("fgsm, lr=0.01", 1), ("fgsm, lr=1e+30", 1)]
    assert rows[0]["Clean"]["mean"] > 80 and rows[1]["Clean"]["mean"] is None


def test_a_comparison_continues_after_its_time_is_up():
    arguments = ["compare", "--methods", "fgsm", "--attacks", "fgsm", "--model", "mlp", "--epochs", 6]
    assert cli_json(*arguments, "--minutes", 0.001)[0]["seeds"] == 0
    assert cli_json(*arguments)[0]["Clean"] == cli_json(*arguments, "--out", "whole")[0]["Clean"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to compare"),
        (["flat-table9"], "Unknown grid"),
        (["--methods", "fgsm,flt"], "Unknown method"),
        (["--methods", "fgsm", "--attacks", "apdg"], "Unknown attack"),
        (["--methods", "fgsm,fgsm"], "Two rows"),
        (["--methods", "flat,fgsm", "--vary", "method.lam=1"], "Unknown FGSM setting 'lam'"),
    ],
)
def test_mistakes_are_found_before_any_training(arguments, message):
    assert message in refusal("compare", *arguments)
    assert not Path("comparisons").exists()


@pytest.mark.parametrize("name", shipped(FOLDER))
def test_shipped_grids_resolve(name):
    grid = Grid.read(name)
    for row in grid.expanded():
        settings = dict(row.settings)
        config = resolve(requested(settings.pop("recipe", None), settings), (3, 32, 32), np.arange(10))
        assert config.guard is None or not row.published
        assert set(row.published) <= {"Clean", "Seconds", *map(str, grid.columns)}
    assert all(check_name(column.attack) for column in grid.columns.values())
