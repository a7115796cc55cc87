"""Whether FLAT is as robust in bfloat16 as in float32: unguarded, by seed, under PGD-50 on 1,000 test images."""

from typing import Any

import torch
from common import arguments, header, row

from art_flat import FastAdversarialTrainer, Muon, evaluate
from art_flat.data import load_data
from art_flat.interop.classifier import classifier_for
from art_flat.methods import FLAT
from art_flat.models.architectures import Normalized, cnn, quicknet


def collapse_prone(shape: tuple[int, ...]) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    return (net := cnn(shape, 10)), torch.optim.Adam(net.parameters(), 1e-3)


def healthy(shape: tuple[int, ...]) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    net = Normalized(quicknet(shape, 10, width=16), [0.47], [0.25], 3)
    return net, Muon(net.parameters(), 0.02, other_lr=0.03)


def main() -> None:
    options = arguments(__doc__, cifar10="cifar10", seeds=[0, 1, 2])
    settings: dict[str, tuple[Any, ...]] = {
        "Fashion-MNIST at 0.2": ("fashion-mnist", collapse_prone, FLAT(lam=4), 0.2, 8, 2, 100),
        "CIFAR-10 at 8/255": (options.cifar10, healthy, FLAT(), 8 / 255, 2, 0.2, 128),
    }
    header("Setting", "Precision", "Seed", "Clean", "PGD-50")
    for name, (source, make, method, eps, epochs, ramp, batch_size) in settings.items():
        data = load_data(source, validation=0, limit=20000)
        for precision in ("float32", "bfloat16"):
            for seed in options.seeds:
                torch.manual_seed(seed)
                net, optimizer = make(data.shape)
                classifier = classifier_for(net, data.shape, 10, bounds=(0.0, 1.0), optimizer=optimizer)
                own: dict[str, Any] = {"eps_ramp_epochs": ramp, "precision": precision, "seed": seed}
                trainer = FastAdversarialTrainer(classifier, method, eps=eps, guard=None, verbose=False, **own)
                trainer.fit(*data.train, batch_size, epochs)
                test = data.test.subset(slice(1000))
                report = evaluate(classifier, *test, eps=eps, attacks=["pgd-50"], checks=False, verbose=False)
                row([name, precision, seed, 100 * report.clean, 100 * report.robust])


if __name__ == "__main__":
    main()
