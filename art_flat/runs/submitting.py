"""From a run folder to a RobustBench submission folder. Nothing is sent anywhere."""

import re
import tempfile
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import torch

from art_flat.data.examples import data_digest
from art_flat.data.loading import default_data_dir
from art_flat.errors import InputError, refuse
from art_flat.evaluation.robustbench.submission import LOCAL_PATH, Paper, Submission, module_name
from art_flat.evaluation.robustbench.tracks import track_for
from art_flat.models.building import Blueprint
from art_flat.models.definition import architecture_name, definition
from art_flat.runs.evaluating import held_out
from art_flat.runs.folder import RunFolder
from art_flat.runtime.weights import state_digest


@dataclass(frozen=True)
class Submitted:
    folder: Path
    name: str
    draft: bool
    clean: float
    """As reproduced through RobustBench's loader."""
    robust: float
    ranking: str | None
    to_do: list[str]
    copied: list[str]
    """The user's own source files of which the submission holds a copy."""


def submit(
    run_dir: str | Path,
    *,
    out: str | Path | None = None,
    name: str | None = None,
    draft: bool = False,
    extra_data: bool | None = None,
    records: str | Path | None = None,
    data: str | None = None,
    title: str = "",
    authors: str = "",
    link: str = "",
    venue: str = "arXiv",
) -> Submitted:
    """What ``art-flat submit`` does. ``title``, ``authors``, ``link`` and ``venue`` are those of the paper.

    :param draft: Build the folder from whatever evaluation there is, marked as a draft and with no claim.
    :param extra_data: By default true if the run began from other weights, or trained on over 50,000 examples.
    :param records: A clone of RobustBench, or its ``model_info`` folder, to rank against.
    :param data: Where the evaluated data is, if not where the run's own was.
    """
    run, about = RunFolder.open(run_dir), Paper(title=title, authors=authors, link=link, venue=venue)
    config, facts, state = run.config(), run.facts(), run.weights()
    name = name or about.identifier(date.today().year)
    folder = Path(out or run.path / ("submission-draft" if draft else "submission"))
    data_dir, weights = Path(config.data_dir or default_data_dir()), state_digest(state)
    candidates = [
        (list(track.objections(report, weights, data_dir)), report, track)
        for report in reversed(run.evaluations())
        if facts.shape == (3, 32, 32) and (track := track_for(len(facts.classes), report.threat["norm"]))
    ]
    problems = []
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
        problems.append(
            f"{name!r} is no name for a model. Give `name` letters, digits and _, in the form NameYearWord."
        )
    if folder.exists() or folder.is_symlink():
        problems.append(f"{folder} already exists. Delete it, or choose another `out`.")
    if not run.evaluations():
        problems.append("The run has no evaluation.")
    elif not candidates:
        problems.append("The tracks are CIFAR-10 (Linf and L2) and CIFAR-100 (Linf), and this run fits none of them.")
    advice = f"Run: art-flat evaluate {run.path} --attacks autoattack. For a folder without a claim, pass `draft=True`."
    if not candidates:
        refuse(problems)
    objections, report, track = min(candidates, key=lambda c: (c[1].weights_sha256 != weights, len(c[0]), c[1].robust))
    if objections and (not draft or report.weights_sha256 != weights):
        raise InputError("\n  - ".join(["This run cannot be submitted:", *problems, *objections]) + f"\n{advice}")
    refuse(problems)

    source = config.changed(data=data) if data else config
    x, y = held_out(source, facts, same_source=not data).subset(slice(report.examples))
    if data_digest(x, torch.from_numpy(y)) != report.data_sha256:
        raise InputError(f"The evaluation was not made on the data at {source.data}. Name its data with `data`.")
    blueprint = Blueprint(config.model, facts.shape, facts.outputs, config.model_settings)
    extra = bool(config.weights) or facts.train_examples > 50_000 if extra_data is None else extra_data
    submission = Submission(name, about, track, architecture_name(blueprint), extra, report, objections, draft)
    ranking = None if draft else track.ranking(Path(records or "."), submission.architecture, report.robust)
    if records and not draft and ranking is None:
        raise InputError(f"{records} has no {track.dataset}/{track.threat} folder of RobustBench records.")
    if LOCAL_PATH.search(repr(config.model_settings)):
        raise InputError("The model's settings name a local path, which would be published and work nowhere else.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        staged = Path(scratch) / "submission"
        submission.write(staged, state, definition(blueprint, facts.mean, facts.std, module_name(name)))
        clean = submission.verify(staged, x[:], y)
        staged.rename(folder)
    to_do = [f"Fill in the paper's {key} (`{key}`)." for key, value in about if not value]
    to_do += ["Upload the folder, put its link in issue.md, tick the boxes you agree to, and open the issue."]
    copied = [file] if (file := config.model.rpartition(":")[0]).endswith(".py") else []
    return Submitted(folder, name, draft, clean, report.robust, ranking, [] if draft else to_do, copied)
