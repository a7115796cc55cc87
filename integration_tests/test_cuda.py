"""The fast path on a real GPU."""

import numpy as np
import pytest
import torch
import torchattacks
from support import adam, cli, cli_json, close, convnet, flat_weights, sgd, trained, trainer_for, wrap

from art_flat import Muon, evaluate
from art_flat.methods import METHODS, Method
from art_flat.runtime.capture import CudaRecorder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(optimizer=sgd):
    return wrap(convnet().cuda(), optimizer, device_type="gpu", preprocessing=(0.3, 0.4))


@pytest.fixture
def captures(monkeypatch):
    done, capture = [], CudaRecorder.capture

    def counted(self, work):
        done.append(capture(self, work))
        return done[-1]

    monkeypatch.setattr(CudaRecorder, "capture", counted)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return done


@pytest.mark.parametrize("optimizer", [sgd, adam, Muon], ids=["sgd", "adamw", "muon"])
@pytest.mark.parametrize("name", METHODS)
def test_graphs_give_the_eager_result(digits, captures, caplog, name, optimizer):
    def run(**options):
        classifier = on_gpu(optimizer)
        cycle = torch.optim.lr_scheduler.OneCycleLR(classifier.optimizer, 0.005, total_steps=25)
        few = digits[0][:150], digits[1][:150]
        return trained(
            classifier, *few, name, epochs=5, eps_ramp_epochs=3, augment=True, fit={"scheduler": cycle}, **options
        )

    close(run(), run(cuda_graphs=False), 2e-3)
    assert captures and "eagerly" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"precision": "float32"}, {"accumulate": 2}], ids=str)
def test_the_default_path_learns(digits, captures, caplog, options):
    x, y = digits
    trainer = trainer_for(on_gpu(adam), guard="pgd", ema=0.9, **options)
    trainer.fit(x[:1400], y[:1400], 32, 8, validation_data=(x[1400:], y[1400:]))
    assert trainer.history[-1]["val_pgd"] > 0.75 and captures and "uncompiled" not in caplog.text


def test_torchattacks_is_captured(digits, captures, caplog):
    classifier = on_gpu()
    trained(classifier, *digits, torchattacks.PGD(classifier.model, 0.1, steps=3))
    assert captures and "eagerly" not in caplog.text


@pytest.mark.parametrize("choose", [lambda x: x.mean().item(), lambda x: np.random.rand()], ids=["read", "host-random"])
def test_host_work_runs_eagerly(digits, captures, caplog, choose):
    class Choosy(Method):
        def loss(self, step):
            return step.train_on(step.attack() if choose(step.x) > 0.3 else step.x)

    trained(on_gpu(), *digits, Choosy())
    assert not captures and caplog.text.count("runs eagerly") == 1


def test_streamed_data_equals_resident_data(digits, captures, monkeypatch):
    resident = trained(on_gpu(), *digits)
    monkeypatch.setattr("art_flat.runtime.hardware.Hardware.keeps_resident", lambda self, size: False)
    close(trained(on_gpu(), *digits), resident, 1e-4)


def test_resuming(digits, captures):
    expected = trained(on_gpu(adam), *digits, epochs=2)
    trained(on_gpu(adam), *digits, epochs=2, fit={"checkpoint_dir": "run", "callbacks": [lambda _: True]})
    trained(resumed := on_gpu(adam), *digits, epochs=2, fit={"checkpoint_dir": "run"})
    close(flat_weights(resumed), expected, 2e-3)


def test_half_precision_evaluation_agrees_with_float32(digits):
    trained(classifier := on_gpu(adam), *digits, epochs=5)
    x, y = digits[0][:300], digits[1][:300]
    half, full = (evaluate(classifier, x, y, eps=0.1, attacks="autoattack", precision=p) for p in ("auto", "float32"))
    assert half.settings["precision"] == "float16" and half.robust == pytest.approx(full.robust, abs=0.007)


def test_the_command_line():
    assert cli_json("fit", "--device", "cuda", "--out", "run")["pgd"] > 0.85
    assert "APGD" in cli("evaluate", "run", "--device", "cpu", "-n", 50).stdout
