"""``AdversarialLoss`` in a plain loop beside the trainer: the cost of a step, and the collapse on Fashion-MNIST."""

import statistics
import warnings
from functools import partial
from typing import Any

import torch
from art.estimators.classification import PyTorchClassifier
from collapse import SETTINGS, accuracies, cost
from common import DEVICE, MODELS, arguments, build, header, random_data, row

from art_flat import AdversarialLoss, FastAdversarialTrainer, RobustnessWarning
from art_flat.data import load_data


def own_loop(classifier: PyTorchClassifier, x: Any, y: Any, batch: int, epochs: int, **settings: Any) -> None:
    x, y, optimizer = torch.as_tensor(x[:], device=DEVICE), torch.as_tensor(y, device=DEVICE), classifier.optimizer
    steps = epochs * -(-len(x) // batch)
    adversarial = AdversarialLoss(classifier.model, optimizer=optimizer, total_steps=steps, **settings)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(batch):
            optimizer.zero_grad()
            adversarial(x[rows], y[rows]).backward()
            optimizer.step()
    adversarial.finish()


def step_costs(steps: dict[str, int], repeats: int) -> None:
    """Both use the fused optimizer and channels-last weights, as the trainer would by itself."""
    header("Model", "Method", "Trainer ms", "Own loop ms", "Ratio")
    for model, count in steps.items():
        x, y = random_data(64 * count, MODELS[model])
        for method in ("fgsm", "flat"):
            classifier = build(model, MODELS[model])
            classifier.model.to(memory_format=torch.channels_last)
            classifier.set_params(optimizer=torch.optim.SGD(classifier.model.parameters(), 0.01, 0.9, fused=True))
            settings: dict[str, Any] = {"method": method, "eps": 0.03, "guard": None}
            trainer = FastAdversarialTrainer(classifier, verbose=False, **settings)
            sides = partial(trainer.fit, x, y, 64, 1), partial(own_loop, classifier, x, y, 64, 1, **settings)
            times = [[1000 * cost(side) / count for side in sides] for _ in range(repeats)]
            theirs, ours = (statistics.median(column) for column in zip(*times, strict=True))
            row([model, method, theirs, ours, ours / theirs])


def collapse(seeds: list[int]) -> None:
    setting = SETTINGS["fashion"]
    data = load_data(setting["data"], validation=0, limit=setting["limit"])
    test = [torch.as_tensor(part[:500], device=DEVICE) for part in data.test]
    header("Seed", "Clean", "FGSM", "PGD-50", "Seconds")
    for seed in seeds:
        classifier = build(shape=data.shape, seed=seed, **setting["model"])
        ramp = setting["ramp"] * setting["limit"] // setting["batch"]
        settings = {"method": "fgsm", "eps": setting["eps"], "eps_ramp_steps": ramp, "seed": seed}
        seconds = cost(partial(own_loop, classifier, *data.train, setting["batch"], setting["epochs"], **settings))
        row([seed, *accuracies(classifier.model, *test, setting["eps"]), seconds])


def main() -> None:
    options = arguments(__doc__, parts=["steps", "collapse"], seeds=[0, 1, 2], repeats=3)
    warnings.simplefilter("ignore", RobustnessWarning)
    if "steps" in options.parts:
        step_costs({"cnn": 200, "resnet18": 5}, options.repeats)
    if "collapse" in options.parts:
        collapse(options.seeds)


if __name__ == "__main__":
    main()
