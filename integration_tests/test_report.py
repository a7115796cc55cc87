"""Figures, and the page in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from support import cli, refusal

from art_flat import load
from art_flat.report import (
    diagnostics,
    plot_accuracy,
    plot_examples,
    plot_loss,
    plot_loss_curve,
    plot_loss_surface,
    plot_signals,
)
from art_flat.runs import RunFolder

MARKUP = '<img src=x onerror="document.title=1">$\\bad{$ 猫'
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def test_figures_show_the_history(digits_run):
    history = RunFolder.open(digits_run).history()
    history[1]["events"].append({"epoch": 1.5, "kind": "alarm"})
    for plot, keys in {plot_loss: ["loss", "val_loss"], plot_accuracy: ["val_clean", "val_fgsm", "val_pgd"]}.items():
        drawn = [list(line.get_ydata()) for line in plot(history).axes[0].lines]
        assert drawn == [[record[key] for record in history] for key in keys]
    assert plot_accuracy(history).axes[0].collections[0].get_offsets()[0, 0] == 1.5
    fosc = plot_signals({"one": history, "two": history[:2]}).axes[1]
    assert [len(line.get_xdata()) for line in fosc.lines] == [4, 2]


def test_figures_of_any_classifier(digits_run, digits):
    classifier = load(digits_run)
    measured = diagnostics(classifier, *digits, eps=0.1)
    assert measured["surface"][0, 0] == pytest.approx(
        classifier.compute_loss(digits[0][:64], np.eye(10)[digits[1][:64]]).mean(), rel=1e-3
    )
    assert measured["surface"][-1, 0] == pytest.approx(measured["fgsm"][-1], rel=1e-3)
    assert np.abs(measured["adversarial"] - measured["clean"]).max() == pytest.approx(0.1)
    assert all(isinstance(plot(measured), Figure) for plot in (plot_loss_curve, plot_loss_surface, plot_examples))


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")
@pytest.mark.pictures
def test_the_page_in_a_browser_keeps_markup_as_text(digits_run, digits):
    from playwright.sync_api import sync_playwright

    x, y = (part[digits[1] < 2] for part in digits)
    np.savez("data.npz", x=x, y=np.array([MARKUP, "</td><script>document.title=2</script>"])[y])
    cli("fit", "--data", "data.npz", "--epochs", 2, "--show-examples", "--out", run := "_<b>$x_$ & run")
    cli("report", run, digits_run, "--out", "both.html")
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page, requests = playwright.chromium.launch(executable_path=BROWSER, args=offline).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := Path("both.html").resolve().as_uri())
        assert page.title() == f"{run}, digits" and page.locator("b, script").count() == 0
        assert MARKUP in page.inner_text("body") and "batch_size" in page.inner_text("body")
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert len(widths) == 8 and min(widths) > 300
        assert [url for url in requests if not url.startswith("data:")] == [address]


@pytest.mark.pictures
def test_an_unfinished_run_has_a_report_too(digits_run):
    Path("run").mkdir()
    for name in ("config.toml", "history.jsonl"):
        shutil.copy(digits_run / name, "run")
    cli("report", "run")
    assert "Not evaluated yet" in Path("run/report.html").read_text()
    assert "not a run folder" in refusal("report", "elsewhere")
    assert ".html" in refusal("report", "run", "--out", "run/config.toml")
