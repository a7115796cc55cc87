"""An epoch, once warm: ours beside a torchattacks loop on the same model and data, each in a process of its own.

The peer is the faster of the loop's plain and channels-last forms. On a CPU it is given in float32, and again under
bfloat16 autocast; on a GPU, again in float16. Memory is our peak over the faster float32 peer's.
"""

import resource
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from common import DEVICE, arguments, header, random_data, row, timed
from peers import EPS, torchattacks_fit
from torch import Tensor, nn

from art_flat import FastAdversarialTrainer
from art_flat.interop.classifier import classifier_for
from art_flat.models.architectures import mlp, resnet18, wide_resnet

SHAPE, GPU = (3, 32, 32), DEVICE == "cuda"


class Transformer(nn.Module):
    """Four layers of width 192, on patches of 4×4 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(3, 192, 4, 4), nn.Parameter(torch.zeros(64, 192))
        layer = nn.TransformerEncoderLayer(192, 3, 768, 0.0, "gelu", batch_first=True, norm_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), nn.Linear(192, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.patches(x).flatten(2).mT + self.places).mean(1))


def vgg() -> nn.Module:
    from torchvision.models import vgg11_bn

    return nn.Sequential(vgg11_bn().features, nn.Flatten(), nn.Linear(512, 10))


MODELS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "resnet18": (lambda: resnet18(SHAPE, 10), 1),
    "transformer": (Transformer, 2),
    "wide-mlp": (lambda: mlp(SHAPE, 10, width=2048), 12),
    "vgg11": (vgg, 2),
    "wrn-16-4": (lambda: wide_resnet(SHAPE, 10, depth=16, widen=4), 1),
}
"""Each network, and how many batches make an epoch of FGSM on a CPU. Nothing was tuned on the last two."""


def measure(model: str, methods: list[str], contender: str, size: int, epochs: int, threads: int) -> list[tuple]:
    """For each method, the seconds of the fastest epoch after the first, and the peak memory so far."""
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    make, batches = MODELS[model]
    found = []
    for method in methods:
        steps = 100 if GPU else batches
        x, y = random_data(size * (max(1, steps // 3) if method == "pgd" else steps), SHAPE)
        net = make().to(DEVICE)
        optimizer = torch.optim.SGD(net.parameters(), 0.001, momentum=0.9)
        classifier = classifier_for(net, SHAPE, 10, bounds=(0.0, 1.0), optimizer=optimizer)
        if contender == "ours":
            trainer = FastAdversarialTrainer(classifier, method, eps=EPS, guard=None, compile=GPU, verbose=False)
            trainer.fit(x, y, size, 1 + epochs)
            seconds = [record["seconds"] for record in trainer.history]
        else:
            fit = torchattacks_fit(method, classifier, channels_last="last" in contender, half="half" in contender)
            seconds = [timed(lambda fit=fit, x=x, y=y: fit(x, y, size)) for _ in range(1 + epochs)]
        memory = torch.cuda.max_memory_reserved() if GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        found.append((min(seconds[1:]), memory, len(x)))
    return found


def main() -> None:
    # The methods are in order of memory, because a process's peak cannot be reset.
    models = ["resnet18"] if GPU else list(MODELS)
    options = arguments(__doc__, models=models, methods=["fgsm", "pgd", "flat"], batch_size=128, epochs=2)
    header("Model", "Method", "Examples", "art-flat", "Peer", "Ratio", "Peer in half precision", "Ratio", "Memory")
    for model in options.models:
        layouts = ["plain"] if model == "wide-mlp" else ["plain", "last"]
        results = {}
        for contender in ["ours", *layouts, f"half {layouts[-1]}"]:
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                job = (model, options.methods, contender, options.batch_size, options.epochs, options.threads)
                results[contender] = fresh.submit(measure, *job).result()
        for method, (own, memory, examples), *peers, (half, *_) in zip(options.methods, *results.values(), strict=True):
            peer, peer_memory, _ = min(peers)
            row([model, method, examples, own, peer, peer / own, half, half / own, memory / peer_memory])


if __name__ == "__main__":
    main()
