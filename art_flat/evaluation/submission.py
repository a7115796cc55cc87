"""The files of a RobustBench submission, and the check that RobustBench can load them."""

import json
import re
import subprocess
import sys
import tempfile
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from art_flat.errors import InputError
from art_flat.evaluation.result import Report, threat_text
from art_flat.evaluation.tracks import Track
from art_flat.runtime.files import write_text
from art_flat.settings.options import Options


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
        texts = {
            f"model_info/{place}/{self.name}.json": json.dumps(self._model_info(), indent=2) + "\n",
            "issue.md": self._issue(),
            "zoo_entry.py": self._zoo_entry(),
            "evaluation.log": f"{self._banner()}{self.report}\n\n{json.dumps(self.report.to_dict(), indent=2)}\n",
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

    def _banner(self) -> str:
        if not self.draft:
            return ""
        return (
            "DRAFT: not a leaderboard claim. Do not submit it.\n" + "".join(f"- {o}\n" for o in self.objections) + "\n"
        )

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
            "architecture": self.architecture,
            "eps": self.track.eps,
            "clean_acc": percent(self.report.clean),
            "reported": percent(self.report.robust),
            "autoattack_acc": percent(self.report.by_attack.get("autoattack", 0.0)),
            **({"footnote": "DRAFT: not a leaderboard claim."} if self.draft else {"unreliable": self._unreliable()}),
        }

    def _unreliable(self) -> bool:
        return any("black-box" in warning for warning in self.report.warnings)

    def _issue(self) -> str:
        report, settings = self.report, self.report.settings
        method = f"{', '.join(map(report.label, report.by_attack))} on {report.examples:,} test images"
        method += (
            f", {threat_text(report.threat)} (pyautoattack {settings['versions']['pyautoattack']}, attack passes in "
        )
        method += f"{settings['precision']}, adversarial examples verified in float32)"
        paper = {"Paper Title": self.paper.title, "Paper URL": self.paper.link, "Paper authors": self.paper.authors}
        claim = {
            "Architecture": self.architecture,
            "Dataset": self.track.dataset,
            "Threat Model": self.track.threat,
            "eps": self.track.eps,
            "Clean accuracy": "no claim" if self.draft else f"{report.clean:.2%}",
            "Robust accuracy": "no claim" if self.draft else f"{report.robust:.2%}",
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
                f"{self._banner()}Issue title: [New Model] {self.name}\n\n# Paper Information\n",
                *(f"- **{key}**: {_plain(value)}" for key, value in paper.items()),
                "\n# Leaderboard Claim(s)\n\n## Model 1\n",
                *(f"- **{key}**: {_plain(value)}" for key, value in claim.items()),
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


def _plain(text: str) -> str:
    return " ".join(text.split()).replace("<", "&lt;")
