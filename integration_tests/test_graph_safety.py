"""Whatever goes wrong with a graph, the run ends with the weights of an eager one, or says how to get them."""

import gc
import sys

import pytest
import torch
from support import convnet, mlp, same_state, trainer_for, wrap
from torch import nn
from torch.autograd.graph import get_gradient_edge

from art_flat import InputError, TrainingError
from art_flat.runtime import processes
from art_flat.runtime.hardware import Hardware


def state_after(model, digits, method="fast", **options):
    trainer_for(wrap(model), method, augment=True, **options).fit(digits[0][:150], digits[1][:150], 32, 5)
    return model.state_dict()


def assert_falls_back(build, digits, caplog, reason, method="fast"):
    same_state(state_after(build(), digits, method), state_after(build(), digits, method, cuda_graphs=False))
    assert caplog.text.count("runs eagerly") == 1 and reason in caplog.text


@pytest.mark.parametrize("method", ["fast", "free"])
def test_a_replay_that_differs_is_not_used(digits, recorder, caplog, monkeypatch, method):
    capture = recorder.capture

    def faulty(work):
        result, replay = capture(work)
        return result, lambda: (replay(), result.gradients[0].neg_())

    monkeypatch.setattr(recorder, "capture", faulty)
    assert_falls_back(lambda: convnet(dropout=0.1), digits, caplog, "replay differs", method)
    assert recorder.replays == 1


def test_python_state_in_the_model_is_noticed(digits, recorder, caplog):
    class Warming(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            return x * (1 + self.calls) ** 2 / 100

    state_after(nn.Sequential(mlp(), Warming()), digits)
    assert "keeps state in Python" in caplog.text and recorder.replays == 1


def test_a_failed_capture_drops_every_graph_outside_the_handler(digits, recorder, caplog, monkeypatch):
    capture, seen = recorder.capture, {}

    def second_fails(work):
        seen["collecting"] = gc.isenabled()
        if recorder.captures:
            seen["replays"] = recorder.replays
            work()
            raise RuntimeError("operation not permitted when stream is capturing")
        return capture(work)

    monkeypatch.setattr(recorder, "capture", second_fails)
    monkeypatch.setattr(recorder, "recover", lambda: seen.update(handling=sys.exception()))
    assert_falls_back(lambda: convnet(dropout=0.1), digits, caplog, "not permitted")
    assert seen == {"collecting": False, "replays": recorder.replays, "handling": None} and gc.isenabled()


def test_a_gpu_left_unusable_says_how_to_go_on(digits, recorder, monkeypatch):
    def fail(*_):
        raise RuntimeError("Offset increment outside graph capture")

    monkeypatch.setattr(recorder, "capture", fail)
    monkeypatch.setattr(recorder, "recover", fail)
    with pytest.raises(TrainingError, match="new process with `cuda_graphs=False`"):
        state_after(mlp(), digits)


def test_graphs_give_up_their_memory_to_a_step_that_needs_it(digits, recorder, caplog):
    class Crowded(nn.Module):
        seen_attack = False

        def forward(self, x):
            if len(x) == 22 and recorder.captures and not recorder.releases and x.requires_grad and self.seen_attack:
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.seen_attack = len(x) == 22
            return x

    assert_falls_back(lambda: nn.Sequential(convnet(dropout=0.1), Crowded()), digits, caplog, "no room")
    assert recorder.releases == 1


def test_a_loss_kept_from_earlier_training_stays_out_of_the_capture(digits, recorder, monkeypatch):
    model = mlp()
    kept = model(torch.tensor(digits[0][:4])).sum()
    old_node, nodes, capture = get_gradient_edge(model[1].weight).node, [], recorder.capture
    monkeypatch.setattr(
        recorder, "capture", lambda work: (nodes.append(get_gradient_edge(model[1].weight).node), capture(work))[1]
    )
    state_after(model, digits)
    assert kept.grad_fn is not None and nodes and old_node not in nodes


@pytest.fixture
def card(monkeypatch):
    def install(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
        return Hardware(torch.device("cuda", 0))

    return install


@pytest.mark.parametrize("capability", [(6, 1), (7, 0)])
def test_a_card_that_torch_cannot_drive_is_named(card, capability):
    with pytest.raises(InputError, match="cannot drive the Some Card.*7.5 or more"):
        processes.join(card(capability).device)


def test_bfloat16_is_not_emulated(card):
    assert [card(capability).checked().native_bfloat16 for capability in [(7, 5), (8, 6)]] == [False, True]


def test_processes_wait_for_hours_while_the_first_one_works(monkeypatch):
    asked = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, timeout: asked.update(timeout=timeout))
    processes.join(torch.device("cpu"))
    assert asked["timeout"].total_seconds() > 6 * 3600
