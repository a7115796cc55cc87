"""From a run folder to a RobustBench submission folder. Nothing is sent anywhere."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from art_flat.data.reading import Split, default_data_dir
from art_flat.errors import InputError, refuse
from art_flat.evaluation.result import Report
from art_flat.evaluation.robustbench.submission import LOCAL_PATH, Paper, Submission, module_name
from art_flat.evaluation.robustbench.tracks import Track, track_for
from art_flat.models.definition import architecture_name, definition
from art_flat.runs.folder import RunFolder
from art_flat.runs.held_out import held_out, split_digest
from art_flat.runs.rebuilding import blueprint_for
from art_flat.runtime.weights import state_digest

_TRAINING_EXAMPLES = 50_000
"""Both CIFAR sets have so many."""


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
    :param extra_data: By default true if the run began from other weights, or trained on more than CIFAR's images.
    :param records: A clone of RobustBench, or its ``model_info`` folder, to rank against.
    :param data: Where the evaluated data is, if not where the run's own was.
    """
    run, paper = RunFolder.open(run_dir), Paper(title=title, authors=authors, link=link, venue=venue)
    config, metadata, state = run.config(), run.metadata(), run.weights()
    name = name or paper.identifier(date.today().year)
    folder = Path(out or run.path / ("submission-draft" if draft else "submission"))
    problems = list(_problems(run, name, folder))
    objections, report, track = _best_evaluation(run, state_digest(state), problems, draft=draft)
    x, y = _evaluated_examples(run, report, data)
    blueprint = blueprint_for(config, metadata)
    if extra_data is None:
        extra_data = bool(config.weights or config.extra_data) or metadata.train_examples > _TRAINING_EXAMPLES
    submission = Submission(name, paper, track, architecture_name(blueprint), extra_data, report, objections, draft)
    ranking = None if draft else track.ranking(Path(records or "."), submission.architecture, report.robust)
    if records and not draft and ranking is None:
        raise InputError(f"{records} has no {track.dataset}/{track.threat} folder of RobustBench records.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        staged = Path(scratch) / "submission"
        submission.write(staged, state, definition(blueprint, metadata.mean, metadata.std, module_name(name)))
        clean = submission.verify(staged, x[:], y)
        staged.rename(folder)
    to_do = [f"Fill in the paper's {key}." for key, value in paper if not value]
    to_do += ["Upload the folder, put its link in issue.md, tick the boxes you agree to, and open the issue."]
    copied = [file] if (file := config.model.rpartition(":")[0]).endswith(".py") else []
    return Submitted(folder, name, draft, clean, report.robust, ranking, [] if draft else to_do, copied)


def _problems(run: RunFolder, name: str, folder: Path) -> Iterator[str]:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
        yield f"{name!r} is no name for a model. Give `name` letters, digits and _, in the form NameYearWord."
    if folder.exists() or folder.is_symlink():
        yield f"{folder} already exists. Delete it, or choose another `out`."
    if LOCAL_PATH.search(repr(run.config().model_settings)):
        yield "The model's settings name a local path, which would be published and would work nowhere else."


def _best_evaluation(
    run: RunFolder, weights: str, problems: list[str], *, draft: bool
) -> tuple[list[str], Report, Track]:
    """The evaluation with the fewest objections, and those. A refusal lists the other ``problems`` too."""
    metadata, reports = run.metadata(), run.evaluations()
    data_dir = Path(run.config().data_dir or default_data_dir())
    candidates = [
        (list(track.objections(report, weights, data_dir)), report, track)
        for report in reversed(reports)
        if metadata.shape == (3, 32, 32) and (track := track_for(len(metadata.classes), report.threat["norm"]))
    ]
    if not candidates:
        no_track = "The tracks are CIFAR-10 (Linf and L2) and CIFAR-100 (Linf), and this run fits none of them."
        refuse([*problems, no_track if reports else "The run has no evaluation."])
    objections, report, track = min(candidates, key=lambda c: (c[1].weights_sha256 != weights, len(c[0]), c[1].robust))
    if objections and (not draft or report.weights_sha256 != weights):
        reasons = "\n  - ".join(["This run cannot be submitted:", *problems, *objections])
        raise InputError(
            f"{reasons}\nRun: art-flat evaluate {run.path} --attacks autoattack. "
            "For a folder without a claim, pass `draft=True`."
        )
    refuse(problems)
    return objections, report, track


def _evaluated_examples(run: RunFolder, report: Report, data: str | None) -> Split:
    config = run.config().changed(data=data) if data else run.config()
    test = held_out(config, run.metadata(), run.path, same_source=not data).split
    # Format 1's evaluations took the first so many examples.
    for split in (test.sample(report.examples), test.subset(slice(report.examples))):
        if split_digest(split) == report.data_sha256:
            return split
    raise InputError(f"The evaluation was not made on the data at {config.data}. Name its data with `data`.")
