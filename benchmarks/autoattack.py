"""Standard AutoAttack on a run's model: ours beside pyautoattack at its defaults, or beside robustbench.benchmark.

A large model takes hours on a CPU. To halve the wait, give each of ``--tools`` a process and a core of its own.
"""

from functools import partial

import torch
from common import DEVICE, arguments, header, row
from triage import peer, spent

from art_flat import evaluate, load
from art_flat.evaluation.zoo import import_robustbench
from art_flat.runs import RunFolder
from art_flat.runs.held_out import held_out


def main() -> None:
    options = arguments(__doc__, run="runs/cifar10", examples=1000, tools=["art-flat", "pyautoattack"])
    folder, classifier = RunFolder.open(options.run), load(options.run)
    metadata = folder.metadata()
    x, y = held_out(folder.config(), metadata, folder.path).split.sample(options.examples)
    x, eps, model = x[:], metadata.eps, classifier.model
    header("Tool", "Examples", "Robust %", "Seconds")
    if "art-flat" in options.tools:
        ours, seconds = spent(partial(evaluate, classifier, x, y, eps=eps, attacks="autoattack", verbose=False))
        row([f"art-flat in {ours.settings['precision']}", len(y), f"{100 * ours.robust:.2f}", seconds])
    if "pyautoattack" in options.tools:
        robust, seconds = spent(partial(peer, model, x, y, eps, "inf", whole=True))
        row(["pyautoattack", len(y), f"{100 * robust:.2f}", seconds])
    if "robustbench" in options.tools:
        robustbench = import_robustbench()
        robustbench.eval.load_clean_dataset = lambda *_: (torch.from_numpy(x), torch.from_numpy(y))
        settings = {"eps": eps, "device": torch.device(DEVICE), "batch_size": 250}
        (_, robust), seconds = spent(partial(robustbench.benchmark, model, len(y), **settings))
        row(["robustbench", len(y), f"{100 * robust:.2f}", seconds])


if __name__ == "__main__":
    main()
