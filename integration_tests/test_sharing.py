"""Caveats travel with a result, and what is shared holds only what the user meant to share."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from art_flat_cli.app import keywords
from art_flat_cli.flags import as_flags
from support import cli, cli_json

from art_flat import Caveat, runs
from art_flat.compare import Comparison, Grid
from art_flat.compare.tables import Cell
from art_flat.report import plot_sweep
from art_flat.runs.describing import without_folders

QUICK = ["--epochs", 1, "--model", "mlp", "--attacks", "fgsm", "--examples", 30]


@pytest.mark.pictures
def test_the_page_holds_no_folder_and_examples_only_on_request(digits):
    (secret := Path("my secret folder").resolve()).mkdir()
    np.savez(secret / "data.npz", x=digits[0][:200], y=digits[1][:200])
    cli("fit", "--data", secret / "data.npz", "--data-dir", secret / "cache", *QUICK, "--out", "run")
    page, run = Path("run/report.html").read_text("utf-8"), runs.RunFolder.open("run")
    assert "data.npz" in page and "secret" not in page and str(Path.cwd()) not in page
    assert "clean" not in run.diagnostics() and 'alt="Examples"' not in page
    cli("fit", "--resume", "--out", "run", "--show-examples", *QUICK)
    assert "clean" in run.diagnostics() and 'alt="Examples"' in Path("run/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("{'table': '/home/ann/x.csv'}", "{'table': 'x.csv'}"),
        (r"Skipped C:\Users\ann\a.png and ~/b/c.png.", "Skipped a.png and c.png."),
        ("/srv/net.py:make", "net.py:make"),
        ("8/255 and timm/resnet18, cat/dog", "8/255 and timm/resnet18, cat/dog"),
    ],
)
def test_paths_lose_their_folders(text, shared):
    assert without_folders(text, runs.Config()) == shared


def test_a_training_caveat_reaches_every_later_result():
    printed = cli("fit", *QUICK, "--lr", 1e-9, "--out", "run", "--quiet").stdout
    (caveat, *_) = runs.RunFolder.open("run").caveats()
    assert caveat[:30] in printed and caveat[:30] in Path("run/report.html").read_text("utf-8")
    assert caveat.kind in cli_json("evaluate", "run", "--attacks", "fgsm", "--quiet")["warning_kinds"]


def test_a_sample_is_stated():
    run = runs.fit(epochs=1, model="mlp", attacks=["fgsm"], examples=50, verbose=False)
    assert "a sample of 50 of the 359" in str(run) and [row["examples"] for row in run.report.by_class] == [5] * 10


def test_an_unreliable_figure_is_marked_in_every_format(digits_run):
    folder = runs.RunFolder.open(digits_run)
    doubted = replace(folder.evaluations()[0], warnings=[Caveat("masked-gradients", "Masked.")])
    assert "unreliable" in plot_sweep([doubted]).legends[0].get_texts()[0].get_text()
    grid = Grid(rows=[{"method": "fgsm"}], columns=["pgd"], note="<script>[a](b)")
    cell = Cell({"Clean": 0.9, "PGD": 0.5}, 1.0, 1.0, False, [], 10, ["PGD"], ["Masked."])
    Comparison(grid, grid.expanded(), {"fgsm": [cell]}).write(Path())
    assert all("50.0 (unreliable)" in Path(f"results.{kind}").read_text("utf-8") for kind in ("md", "tex", "html"))
    assert Path("results.csv").read_text("utf-8").splitlines()[1].endswith(",PGD")
    assert r"\<script\>\[a\](b)" in Path("results.md").read_text("utf-8")


def test_a_sweep_is_plotted_as_typed_and_keeps_threat_models_apart(digits_run):
    def sweep(**settings):
        return runs.evaluate_target(digits_run / "model.pt", attacks=["fgsm"], examples=20, verbose=False, **settings)

    reports = [*sweep(eps=["0.1std", "0.2std"]), *sweep(eps=[0.1, 0.2]), *sweep(eps=[0.1, 0.3], bounds="0:2")]
    deviations, plain = plot_sweep(reports).axes
    if "std" not in deviations.get_xlabel():
        deviations, plain = plain, deviations
    assert [list(line.get_xdata()) for line in deviations.lines] == [[0.1, 0.2]]
    assert sorted(list(line.get_xdata()) for line in plain.lines) == [[0.1, 0.2], [0.1, 0.3]]
    assert len({line.get_label() for line in plain.lines}) == 2


def test_the_command_shows_keywords_as_flags():
    message = "Pass `resume=True`, `cuda_graphs=False`, `device='cpu'` or `nb_epochs`; not `other`."
    assert as_flags(message, keywords()) == "Pass --resume, --no-cuda-graphs, --device cpu or --epochs; not `other`."
