"""The loop that a good practitioner would write for CIFAR-10 at 8/255, given so many seconds.

It is FGSM from a random start (torchattacks' FFGSM) with one-cycle SGD and the settings of Wong et al., in
channels-last. A CPU's runs underfit, so there images are flipped and not shifted. The weights go to --out, for race.py.
"""

import json
import time

import torch
import torchattacks
from common import DEVICE, arguments
from torch import Tensor, nn

from art_flat.core.threat import Threat
from art_flat.data import load_data
from art_flat.data.augment import Augment
from art_flat.models.architectures import ARCHITECTURES, Normalized

MEAN, STD = [0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616]


class Mixed(nn.Module):
    def __init__(self, model: nn.Module, enabled: bool) -> None:
        super().__init__()
        self.model, self.enabled = model, enabled

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.enabled):
            return self.model(x).float()


def main() -> None:
    options = arguments(
        __doc__, data="cifar10", model="resnet18", settings="{}", bfloat16=0, seconds=600.0, lr=0.2, out="peer.pt"
    )
    train = load_data(options.data, validation=0).train
    x, y = torch.from_numpy(train.x[:]).to(DEVICE), torch.from_numpy(train.y).to(DEVICE)
    torch.manual_seed(0)
    net = Normalized(ARCHITECTURES[options.model]((3, 32, 32), 10, **json.loads(options.settings)), MEAN, STD, 3)
    model = Mixed(net.to(DEVICE, memory_format=torch.channels_last), bool(options.bfloat16))
    attack = torchattacks.FFGSM(model, 8 / 255, 10 / 255)
    optimizer = torch.optim.SGD(model.parameters(), options.lr, momentum=0.9, weight_decay=5e-4)
    augment = Augment(crop=4 if DEVICE == "cuda" else 0, flip=True)
    bounds = Threat.build(0.0, "inf", (0.0, 1.0), (3, 32, 32), x.device)
    torch.backends.cudnn.benchmark = True
    started, progress, seen = time.perf_counter(), 0.0, 0
    while progress < 1:
        images = augment(x, bounds).contiguous(memory_format=torch.channels_last)
        for rows in torch.randperm(len(x), device=DEVICE).split(128):
            if (progress := (time.perf_counter() - started) / options.seconds) >= 1:
                break
            optimizer.param_groups[0]["lr"] = options.lr * min(progress / 0.4, (1 - progress) / 0.6)
            loss = nn.functional.cross_entropy(model(attack(images[rows], y[rows])), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += len(rows)
    about = {"model": options.model, "settings": options.settings, "epochs": seen / len(x), "seconds": options.seconds}
    torch.save(about | {"weights": net.cpu().state_dict()}, options.out)
    print(f"{seen / len(x):.1f} epochs in {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
