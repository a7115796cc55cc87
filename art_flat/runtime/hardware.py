"""What the device at hand can do. No other module asks which kind it is."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from art_flat.errors import InputError
from art_flat.runtime import internals

_RESIDENT_SHARE = 0.4


@dataclass(frozen=True)
class Hardware:
    device: torch.device

    @classmethod
    def named(cls, choice: str = "auto") -> "Hardware":
        """From ``"auto"``, ``"cpu"`` or ``"cuda"``. ART would fall back to the CPU without a word."""
        if choice == "cuda" and not torch.cuda.is_available():
            raise InputError("`device` is cuda, but torch sees no GPU. Use `device='cpu'`, or install torch for CUDA.")
        if choice == "cpu" or not torch.cuda.is_available():
            return cls(torch.device("cpu"))
        claim_gpu()
        return cls(torch.device("cuda", torch.cuda.current_device())).checked()

    def checked(self) -> "Hardware":
        """Refuse a card for which this build of torch has no kernels, before its first one fails obscurely."""
        if not self.is_gpu or torch.version.hip:
            return self
        major, minor = torch.cuda.get_device_capability(self.device)
        built = [int("".join(filter(str.isdecimal, target))) for target in torch.cuda.get_arch_list()]
        if built and 10 * major + minor < min(built):
            raise InputError(
                f"This build of torch cannot drive the {self.name} (compute capability {major}.{minor}; it needs "
                f"{min(built) / 10} or more). Install a build for an older CUDA from pytorch.org, or use the CPU."
            )
        return self

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.is_gpu else "cpu"

    @property
    def native_bfloat16(self) -> bool:
        """Whether bfloat16 is multiplied in hardware. Emulated, it is slower than float32."""
        if self.is_gpu:
            return torch.cuda.get_device_capability(self.device)[0] >= 8
        return self.device.type == "cpu" and internals.cpu_multiplies_bfloat16()

    @property
    def captures_graphs(self) -> bool:
        return self.is_gpu

    @property
    def gains_from_compiling(self) -> bool:
        return self.is_gpu

    @property
    def gains_from_tiles(self) -> bool:
        """Whether matrix products run about as fast as convolutions.

        They come from MKL, which uses AVX-512 on Intel's processors. On AMD's they can then be three times slower.
        """
        if self.device.type != "cpu":
            return False
        vectors = torch.backends.cpu.get_cpu_capability()
        return vectors == "AVX2" or (vectors == "AVX512" and "Intel" in torch.cpu.get_capabilities()["cpu_name"])

    @property
    def gains_from_patches(self) -> bool:
        """Whether computing parts of feature maps saves time. They come in many shapes, each new to a GPU's kernels."""
        return not self.is_gpu

    @property
    def takes_any_batch_size(self) -> bool:
        """On a GPU a new batch size costs more in kernel set-up than dropping finished examples saves."""
        return not self.is_gpu

    @property
    def collective_backend(self) -> str:
        return "nccl" if self.is_gpu else "gloo"

    @property
    def generators(self) -> list[torch.Generator]:
        """The global random streams that work here draws from."""
        own = [torch.cuda.default_generators[self.device.index or 0]] if self.is_gpu else []
        return [torch.default_generator, *own]

    def trains_channels_last(self, layer: nn.Conv2d) -> bool:
        """On a CPU, a strided 1×1 convolution with fewer input channels than a vector holds (8 or 16) does not.

        Its weights get wrong gradients, or the process crashes: https://github.com/uxlfoundation/oneDNN/issues/6035.
        """
        narrow = layer.in_channels // layer.groups < 16
        return self.is_gpu or not (narrow and max(layer.kernel_size) == 1 and max(layer.stride) > 1)

    def attack_batch_size(self, values: int, largest_map: int) -> int:
        """Enough to fill a GPU; on a CPU, few enough that activations stay in cache.

        The arguments count one example's values: in the input, and in the largest output of a convolution.
        """
        if self.is_gpu:
            return 64 * min(64, max(1, 50_000 // values))
        return min(2048, max(8, min(400_000 // values, 2**22 // largest_map)))

    def keeps_resident(self, size: int) -> bool:
        """Whether data of so many bytes should move to the device once, and stay."""
        return self.is_gpu and size < _RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0]

    def loader_workers(self, processes: int) -> int:
        """Workers would only take cores from a CPU run; and unless forked, they would rerun the user's script."""
        return min(8, (os.cpu_count() or 1) // processes) if self.is_gpu and sys.platform == "linux" else 0

    def pinned(self, tensor: Tensor) -> Tensor:
        """A host tensor in the memory from which it reaches the device without blocking."""
        return tensor.pin_memory() if self.is_gpu else tensor

    @contextmanager
    def autotuning(self, enabled: bool) -> Iterator[None]:
        """Whether cuDNN tries out its kernels on each new shape, which only shapes used many times repay."""
        cudnn = torch.backends.cudnn
        with self._backends_set((cudnn, "benchmark", enabled and not cudnn.deterministic)):
            yield

    @contextmanager
    def strict_float32(self) -> Iterator[None]:
        """float32 without TF32."""
        backends: Any = torch.backends
        with self._backends_set(*((b, "fp32_precision", "ieee") for b in (backends.cudnn.conv, backends.cuda.matmul))):
            yield

    @contextmanager
    def _backends_set(self, *changes: tuple[Any, str, Any]) -> Iterator[None]:
        with ExitStack() as undo:
            for backend, name, value in changes if self.is_gpu else ():
                undo.callback(setattr, backend, name, getattr(backend, name))
                setattr(backend, name, value)
            yield


def claim_gpu() -> None:
    """Under ``torchrun``, make this process's own GPU the current one, which is where ART puts a new classifier."""
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        torch.cuda.set_device(local_gpu())


def local_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
