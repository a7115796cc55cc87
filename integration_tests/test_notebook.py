"""Watching a run from a real Jupyter kernel and from MLflow."""

import base64
import re

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, mlp, trainer_for, wrap

CELLS = [
    f"import sys; sys.path.insert(0, {str(ROOT / 'integration_tests')!r})\nfrom support import *",
    "trainer = trainer_for(wrap(mlp(), adam), guard='pgd', verbose=True)\n"
    "trainer.fit(*(data := load_digit_arrays()), 64, 3, validation_data=data, validate_every=2)",
    "from art_flat.report import plot_accuracy\nplot_accuracy(trainer.history)",
]


def test_progress_and_plots_in_a_jupyter_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    NotebookClient(notebook, kernel_name="python3", timeout=300).execute()
    progress, (plot,) = notebook.cells[1].outputs, notebook.cells[2].outputs
    assert "87/87" in str(progress) or "widget-view" in str(progress)
    assert base64.b64decode(plot.data["image/png"]).startswith(b"\x89PNG")


def test_the_manuals_lines_log_to_mlflow(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    mlflow = pytest.importorskip("mlflow")
    (lines,) = re.findall(r"```py\n(import mlflow.*?)```", (ROOT / "docs" / "python.md").read_text("utf-8"), re.DOTALL)
    trainer = trainer_for(wrap(mlp()))
    exec(lines, {"trainer": trainer, "x_train": digits[0], "y_train": digits[1]})
    logged = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "loss")
    assert sorted((one.step, one.value) for one in logged) == [(one["epoch"], one["loss"]) for one in trainer.history]
