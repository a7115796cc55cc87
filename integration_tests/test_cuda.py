"""The fast path on a real GPU."""

import numpy as np
import pytest
import torch
import torchattacks
from evaluation_support import linear_problem
from support import adam, cli, cli_json, close, convnet, events, flat_weights, sgd, trained, trainer_for, wrap
from test_guard import EPS

from art_flat import AdversarialLoss, Muon, evaluate, sweep
from art_flat.methods import METHODS, Method
from art_flat.models.architectures import ARCHITECTURES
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


@pytest.mark.parametrize("norm", ["inf", 2])
def test_triage_and_its_sweep_match_the_closed_form(norm):
    classifier, x, y, exact = linear_problem(10)
    radii = [0.015 * step * (1 if norm == "inf" else 3) for step in (0.5, 1, 2)]
    reports = sweep(classifier.model.cuda(), x, y, eps=radii, norm=norm, verbose=False)
    assert [report.robust for report in reports] == pytest.approx([exact(eps, norm) for eps in radii])


def test_the_guard_takes_over_between_graphs(digits, captures, caplog):
    torch.manual_seed(0)
    model = ARCHITECTURES["mlp"]((1, 8, 8), 10, width=96, depth=3).cuda()
    classifier = wrap(model, lambda parameters: torch.optim.Adam(parameters, 5e-3), device_type="gpu")
    trainer = trainer_for(classifier, "fgsm", eps=EPS, eps_ramp_epochs=4, guard="pgd")
    trainer.fit(digits[0][:1400], digits[1][:1400], 64, 45)
    assert "alarm" in events(trainer) and len(captures) > 2 and "eagerly" not in caplog.text
    report = evaluate(classifier, digits[0][1400:], digits[1][1400:], eps=EPS, attacks="pgd-50", checks=False)
    assert report.robust > 0.25


@pytest.mark.parametrize("options", [{}, {"awp": 0.005}, {"augment": "crop+cutmix"}], ids=str)
def test_dropout_is_captured_beside_a_loss_that_the_user_holds(digits, captures, caplog, options):
    classifier = wrap(convnet(dropout=0.2).cuda(), adam, device_type="gpu")
    held = classifier.model(torch.tensor(digits[0][:8]).cuda()).sum()
    trained(classifier, *digits, epochs=4, **options)
    assert held.requires_grad and captures and "eagerly" not in caplog.text
    assert evaluate(classifier, *digits, eps=0.1, attacks="pgd").robust > 0.3


def test_training_goes_on_after_a_capture_fails(digits, caplog):
    class Uncapturable(Method):
        def loss(self, step):
            if torch.cuda.is_current_stream_capturing():
                step.x.sum().item()
            return step.train_on(step.attack(start=step.threat.random_start(step.x)))

    close(*(trained(on_gpu(), *digits, Uncapturable(), cuda_graphs=graphs) for graphs in (True, False)), 2e-2)
    assert caplog.text.count("runs eagerly") == 1


def test_the_users_own_loop(digits):
    model, (x, y) = convnet().cuda(), (torch.tensor(part).cuda() for part in digits)
    adversarial, optimizer = AdversarialLoss(model, "flat", eps=0.1, total_steps=6 * 57), adam(model.parameters())
    for rows in torch.arange(len(y)).split(32) * 6:
        optimizer.zero_grad()
        adversarial(x[rows], y[rows]).backward()
        optimizer.step()
    assert evaluate(model, *digits, eps=0.1).robust > 0.7


def test_the_command_line():
    assert cli_json("fit", "--device", "cuda", "--out", "run")["pgd"] > 0.85
    assert "triage" in cli("evaluate", "run", "--device", "cpu", "-n", 50).stdout
