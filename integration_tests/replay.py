"""A stand-in for CUDA graphs on the CPU, as strict as the real thing.

Capturing records kernels and has no effect. Replaying reruns those kernels on the same memory, without any Python of
the step, so whatever a real graph would freeze is frozen here too.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}


def aliases(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, values)


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.overwritten, self.reads = [], [], False

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        name, kwargs = kernel.overloadpacket.__name__, kwargs or {}
        self.reads |= name in READS
        inputs = aliases((args, kwargs))
        if kernel._schema.is_mutable or "batch_norm" in name:
            written = tensors(inputs) if "batch_norm" in name else tensors(inputs[0][0])
            self.overwritten += [(tensor, tensor.clone()) for tensor in written if 0 not in tensor.stride()]
        result = kernel(*args, **kwargs)
        if not kernel.is_view and torch.Tag.inplace_view not in kernel.tags:
            self.kernels.append((kernel, inputs, tensors(aliases(result))))
        return result

    def replay(self):
        for kernel, (args, kwargs), outputs in self.kernels:
            for held, fresh in zip(outputs, tensors(kernel(*args, **kwargs)), strict=True):
                if held.data_ptr() != fresh.data_ptr():
                    held.copy_(fresh)


class CpuRecorder:
    def __init__(self):
        self.captures = self.replays = self.releases = self.recoveries = 0

    def warm_up(self, work, *, inspect):
        if not inspect:
            return work(), None
        with Tape() as tape:
            result = work()
        return result, "it reads a value" if tape.reads else None

    def capture(self, work):
        with torch.random.fork_rng([]), Tape() as tape:
            result = work()
        for tensor, value in reversed(tape.overwritten):
            tensor.copy_(value)
        self.captures += 1

        def replay():
            self.replays += 1
            tape.replay()

        return result, replay

    def release(self):
        self.releases += 1

    def recover(self):
        self.recoveries += 1
