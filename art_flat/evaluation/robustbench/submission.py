"""The files of a RobustBench submission, and the check that RobustBench can load them."""

import json
import re
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_flat.errors import InputError
from art_flat.evaluation.result import Report
from art_flat.evaluation.robustbench.tracks import Track
from art_flat.evaluation.robustbench.zoo import import_robustbench
from art_flat.runtime.files import write_text
from art_flat.runtime.plain import mapped, markdown_text
from art_flat.settings.options import Options

LOCAL_PATH = re.compile(r"""(?<![^\s'"(\[=,])(?:~?|[A-Za-z]:|\.\.?)[/\\]+(?:[^/\\'"\n,:;()]+[/\\]+)+""")
"""The folders at the start of a path in some text."""


class Paper(Options):
    title: str = ""
    authors: str = ""
    link: str = ""
    venue: str = "arXiv"

    def identifier(self, year: int) -> str:
        """RobustBench's NameYearFirstWord: the first author's surname, the year, and the title's first word."""
        author = re.findall(r"[^\W\d_]+", re.split(r",| and ", self.authors)[0]) or ["Anonymous"]
        word = re.findall(r"[^\W_]+", self.title) or ["Robust"]
        name = unicodedata.normalize("NFKD", f"{author[-1]}{year}{word[0][0].upper()}{word[0][1:]}")
        return re.sub(r"[^A-Za-z0-9]", "", name)


@dataclass(frozen=True)
class Submission:
    name: str
    paper: Paper
    track: Track
    architecture: str
    extra_data: bool
    report: Report
    objections: list[str]
    """What stands in the way of a claim. With any, or on request, the submission is a draft."""
    draft: bool

    def write(self, folder: Path, state: dict[str, Tensor], sources: dict[str, str]) -> None:
        place = Path(self.track.dataset) / self.track.threat
        report = Report.from_dict(_without_paths(self.report.to_dict()))
        texts = {
            f"model_info/{place}/{self.name}.json": json.dumps(self._model_info(), indent=2) + "\n",
            "issue.md": self._issue(),
            "zoo_entry.py": self._zoo_entry(),
            "evaluation.log": f"{self._banner()}{report}\n\n{json.dumps(report.to_dict(), indent=2)}\n",
            **({"DRAFT.txt": self._banner()} if self.draft else {}),
            **sources,
        }
        for name, text in texts.items():
            write_text(folder / name, text)
        # load_model cuts these two prefixes' length from any key that merely contains them. Keys that start with both
        # come through unharmed.
        prefix = "module.model." if any("module." in key or "model." in key for key in state) else ""
        (folder / "models" / place).mkdir(parents=True)
        torch.save({prefix + key: value for key, value in state.items()}, folder / "models" / place / f"{self.name}.pt")

    def verify(self, folder: Path, x: np.ndarray, y: np.ndarray) -> float:
        """The clean accuracy that RobustBench's own loader gives in a fresh process. It must be the claimed one."""
        import_robustbench()  # Here, a damaged installation is told apart from a faulty submission.
        with tempfile.TemporaryDirectory() as scratch:
            np.savez(data := Path(scratch) / "test.npz", x=x, y=y)
            script = Path(__file__).with_name("submission_check.py")
            arguments = [folder.resolve(), self.name, self.track.dataset, self.track.threat, data]
            command = [sys.executable, "-P", "-B", str(script), *map(str, arguments)]
            done = subprocess.run(command, capture_output=True, text=True, cwd=scratch, check=False)
        if done.returncode:
            raise InputError(f"RobustBench could not load the submission: {done.stderr.strip().splitlines()[-1:]}")
        accuracy = float(done.stdout.split()[-1])
        if abs(accuracy - self.report.clean) > 0.0005 + 1e-9:
            raise InputError(
                f"Loaded by RobustBench the model scores {accuracy:.2%}, not the evaluated {self.report.clean:.2%}."
            )
        return accuracy

    def _banner(self, escape: Callable[[str], str] = str) -> str:
        if not self.draft:
            return ""
        reasons = "".join(f"- {escape(_without_paths(objection))}\n" for objection in self.objections)
        return f"DRAFT: not a leaderboard claim. Do not submit it.\n{reasons}\n"

    def _model_info(self) -> dict[str, Any]:
        def percent(value: float) -> str:
            return "" if self.draft else f"{100 * value:.2f}"

        return {
            "link": self.paper.link,
            "name": self.paper.title,
            "authors": self.paper.authors,
            "additional_data": self.extra_data,
            "number_forward_passes": 1,
            "dataset": self.track.dataset,
            "venue": self.paper.venue,
            "architecture": _without_paths(self.architecture),
            "eps": self.track.eps,
            "clean_acc": percent(self.report.clean),
            "reported": percent(self.report.robust),
            "autoattack_acc": percent(self.report.by_attack.get("autoattack", 0.0)),
            **(
                {"footnote": "DRAFT: not a leaderboard claim."}
                if self.draft
                else {"unreliable": self.report.unreliable}
            ),
        }

    def _issue(self) -> str:
        report, settings = self.report, self.report.settings
        method = (
            f"{report.attack_label} on {report.examples:,} test images, {report.threat_label} "
            f"(pyautoattack {settings['versions']['pyautoattack']}, attack passes in {settings['precision']}, "
            "adversarial examples verified in float32)"
        )
        robust = f"{report.robust:.2%}{' (unreliable: see evaluation.log)' if report.unreliable else ''}"
        paper = {"Paper Title": self.paper.title, "Paper URL": self.paper.link, "Paper authors": self.paper.authors}
        claim = {
            "Architecture": _without_paths(self.architecture),
            "Dataset": self.track.dataset,
            "Threat Model": self.track.threat,
            "eps": self.track.eps,
            "Clean accuracy": "no claim" if self.draft else f"{report.clean:.2%}",
            "Robust accuracy": "no claim" if self.draft else robust,
            "Additional data": str(self.extra_data).lower(),
            "Evaluation method": method,
            "Checkpoint and code": "(link to this folder once it is uploaded)",
        }
        boxes = [
            "Add this model to the Model Zoo",
            "Its architecture is not yet in the zoo",
            "Release it under the MIT licence",
        ]
        return "\n".join(
            [
                f"{self._banner(_markdown)}Issue title: [New Model] {self.name}\n\n# Paper Information\n",
                *(f"- **{key}**: {_markdown(value)}" for key, value in paper.items()),
                "\n# Leaderboard Claim(s)\n\n## Model 1\n",
                *(f"- **{key}**: {_markdown(value)}" for key, value in claim.items()),
                "\n# Model Zoo:\n",
                *(f"- [{'x' if 'architecture' in box else ' '}] {box}" for box in boxes),
                "",
            ]
        )

    def _zoo_entry(self) -> str:
        return (
            f"# For the {self.track.threat} entries of robustbench/model_zoo/{self.track.dataset}.py.\n"
            f"from {module_name(self.name)} import build\n\n"
            f'entry = ("{self.name}", {{"model": build, "gdrive_id": "ID of the checkpoint on Google Drive"}})\n'
        )


def module_name(name: str) -> str:
    return f"{name.lower().replace('-', '_')}_model"


def _markdown(text: str) -> str:
    """A web address on its own stays a link."""
    return f"<{text}>" if re.fullmatch(r"https?://[^\s<>]+", text) else markdown_text(text)


def _without_paths(value: Any) -> Any:
    """Plain values, with each path in their text cut down to the file's name."""
    return mapped(lambda item: LOCAL_PATH.sub("", item) if isinstance(item, str) else item, value)
