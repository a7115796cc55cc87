"""What each process runs in test_distributed.py."""

from contextlib import nullcontext

import torch
from support import adam, convnet, flat_weights, load_digit_arrays, mlp, sgd, trained, trainer_for, wrap
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from art_flat import AdversarialLoss, Guard
from art_flat.methods import FGSM, METHODS, Hybrid

ALL = load_digit_arrays()
X, Y = ALL[0][:151], ALL[1][:151]


def comparable():
    """Without BatchNorm or random starts, any number of processes must give the same weights."""
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 32, shuffle=True)
    return {
        "flat": trained(wrap(mlp()), X, Y, epochs=2),
        "hybrid": trained(wrap(mlp()), X, Y, Hybrid(mix=(1, 1, 0)), epochs=2, accumulate=2),
        "loader": trained(wrap(mlp()), loader, None, epochs=2),
    }


def own_loop(name, *, alone=False, **settings):
    """Two accumulated parts a step, under the user's own DistributedDataParallel."""
    model, (rank, world) = mlp(), (0, 1) if alone else (torch.distributed.get_rank(), 2)
    wrapper, optimizer = model if alone else DistributedDataParallel(model), sgd(model.parameters())
    adversarial = AdversarialLoss(wrapper, name, eps=0.1, eps_ramp_steps=5, seed=0, accumulate=2, **settings)
    for rows in torch.arange(25 * 32).split(32):
        for part, last in zip(rows[rank::world].chunk(2), (False, True), strict=True):
            with nullcontext() if alone or last else wrapper.no_sync():
                (adversarial(*(torch.tensor(values[part]) for values in ALL)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    adversarial.finish()
    assert len(adversarial.probes) == 2
    return flat_weights(model)


def main():
    seen, results = [], {"comparable": comparable()}
    rank = torch.distributed.get_rank()

    class Counting(FGSM):
        def loss(self, step):
            seen.append(len(step.x))
            return super().loss(step)

    trained(wrap(mlp()), X, Y, Counting())
    # Each process starts from its own weights and draws its own seed.
    random = {name: trained(wrap(convnet(seed=rank)), X, Y, name, seed=None) for name in METHODS}
    guarded = trainer_for(wrap(convnet(), adam), "hybrid", eps=0.2, guard=Guard(tolerance=0, steps=2))
    guarded.fit(*ALL, 32, 2, validation_data=(X, Y))
    random["guarded"] = flat_weights(guarded.get_classifier())
    random |= {f"own {name}": own_loop(name) for name in ("flat", "yopo")} | {"own awp": own_loop("pgd", awp=0.01)}
    random["whole"] = trained(wrap(convnet()), X, Y, "free", epochs=2)
    trained(wrap(convnet()), X, Y, "free", epochs=2, fit={"checkpoint_dir": "run", "callbacks": [lambda _: rank == 1]})
    random["resumed"] = trained(wrap(convnet()), X, Y, "free", epochs=2, fit={"checkpoint_dir": "run"})
    history = [record | {"seconds": 0} for record in guarded.history]
    torch.save(results | {"random": random, "seen": seen, "history": history}, f"rank{rank}.pt")


if __name__ == "__main__":
    main()
