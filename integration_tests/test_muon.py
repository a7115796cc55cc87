"""Muon against steps worked by hand."""

import pytest
import torch
from replay import Tape
from support import close
from torch import nn

from art_flat import Muon
from art_flat.engine.muon import orthogonalise
from art_flat.models.architectures import resnet18
from art_flat.runtime.hardware import Hardware


@pytest.fixture
def exact(monkeypatch):
    monkeypatch.setattr(Hardware, "native_bfloat16", False)


@pytest.mark.parametrize("shape", [(3, 8, 20), (3, 20, 8)])
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-4), (True, 0.03)])
def test_newton_schulz_acts_on_singular_values_alone(monkeypatch, shape, bfloat16, tolerance):
    monkeypatch.setattr(Hardware, "native_bfloat16", bfloat16)
    torch.manual_seed(0)
    matrices = torch.randn(shape)
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    close(orthogonalise(matrices).float(), left * values[:, None] @ right, tolerance)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_steps(exact, layout):
    torch.manual_seed(0)
    shapes = [(4, 2, 3, 3), (6, 5, 1, 1), (4, 2, 3, 3), (4, 18, 1, 1)]
    kernels = [nn.Parameter(torch.randn(shape).contiguous(memory_format=layout)) for shape in shapes]
    bias = nn.Parameter(torch.randn(4))
    twin, expected = nn.Parameter(bias.detach().clone()), [kernel.detach().clone() for kernel in kernels]
    optimizer, plain = Muon([*kernels, bias]), torch.optim.SGD([twin], 0.2, 0.9, weight_decay=5e-4)
    momenta = [0] * len(kernels)
    for _ in range(3):
        bias.grad = torch.randn(4)
        twin.grad = bias.grad.clone()
        for index, kernel in enumerate(kernels):
            kernel.grad = torch.randn(kernel.shape)
            momenta[index] = 0.6 * momenta[index] + kernel.grad
            direction = orthogonalise((kernel.grad + 0.6 * momenta[index]).flatten(1)[None]).reshape(kernel.shape)
            expected[index] = expected[index] * len(kernel) ** 0.5 / expected[index].norm() - 0.07 * direction
        optimizer.step()
        plain.step()
    close([kernel.detach() for kernel in kernels], expected)
    close(bias, twin)


def test_a_step_launches_few_kernels():
    model = resnet18((3, 32, 32), 10, width=16).to(memory_format=torch.channels_last)
    optimizer = Muon(model.parameters())
    model(torch.rand(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    with Tape() as tape:
        optimizer.step()
    assert len(tape.kernels) < 240
