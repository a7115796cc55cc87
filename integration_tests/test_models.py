"""Named and own models, fine-tuning and export."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import blobs, cli, convnet, python, refusal, saved_weights

from art_flat import load, runs
from art_flat.models.architectures import ARCHITECTURES
from art_flat.models.building import Blueprint
from art_flat.runtime.old_packages import import_timm


@pytest.mark.parametrize(
    ("name", "size"), [("resnet18", 11_173_962), ("preactresnet18", 11_172_170), ("wrn-28-10", 36_479_194)]
)
def test_architectures_have_their_published_sizes(name, size):
    with torch.device("meta"):
        model = ARCHITECTURES[name]((3, 32, 32), 10)
        assert model(torch.empty(2, 3, 32, 32)).shape == (2, 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == size


STANDALONE = """
import sys
sys.modules["art_flat"] = None
import numpy as np, onnxruntime, torch
x = np.load("x.npy")
model, session = torch.export.load("run/model.pt2").module(), onnxruntime.InferenceSession("run/model.onnx")
np.savez("out.npz", whole=model(torch.from_numpy(x)).detach(), one=model(torch.from_numpy(x[:1])).detach(),
         onnx=session.run(None, {"inputs": x})[0])
"""


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="onnxruntime has no build for this Python.")
def test_an_own_model_exports_and_runs_without_art_flat(digits):
    Path("mine.py").write_text("from support import convnet\n\ndef make():\n    return convnet(outputs=1000)\n")
    cli("fit", "--model", "mine.py:make", "--norm", 2, "--eps", 0.3, "--epochs", 3, "--onnx", "--out", "run")
    np.save("x.npy", x := digits[0][:37])
    python(STANDALONE)
    expected, found = load("run").predict(x), np.load("out.npz")
    assert expected.shape == (37, 10) and (expected.argmax(1) == digits[1][:37]).mean() > 0.8
    for form, outputs in found.items():
        assert outputs == pytest.approx(expected[: len(outputs)], abs=1e-4), form
    Path("mine.py").rename("moved.py")
    assert "mine.py" in refusal("evaluate", "run")
    assert np.array_equal(load("run", model="moved.py:make").predict(x), expected)


def frozen_fit(**settings):
    """A rate so small that the weights stay where they began."""
    return runs.fit(lr=1e-30, epochs=1, method="standard", extras=False, verbose=False, **settings)


@pytest.mark.parametrize("form", ["plain.pt", "wrapped.pth", "weights.safetensors"])
def test_fine_tuning_keeps_the_body_and_fits_the_head(form):
    state = convnet(outputs=7, seed=5).state_dict()
    torch.save(state, "plain.pt")
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, "wrapped.pth")
    save_file(state, "weights.safetensors")
    run = frozen_fit(model="support:convnet", model_settings={"outputs": 7}, weights=form)
    saved = saved_weights(run.folder.path)
    assert torch.equal(saved["net.3.weight"], state["3.weight"]) and saved["net.7.weight"].shape == (10, 128)
    assert (saved["mean"].item(), saved["std"].item()) == (0, 1)


def test_fine_tuning_from_a_run_keeps_its_normalisation(digits_run, digits):
    np.savez("two.npz", x=digits[0][digits[1] < 2] / 2, y=digits[1][digits[1] < 2])
    run = frozen_fit(data="two.npz", weights=digits_run)
    before, after = saved_weights(digits_run), saved_weights(run.folder.path)
    assert all(torch.equal(before[key], after[key]) for key in ("mean", "std", "net.0.weight"))
    assert run.classifier.nb_classes == 2


@pytest.mark.parametrize("name", ["timm:resnet10t", "torchvision:squeezenet1_1"])
def test_library_models_by_name_on_grey_images(name):
    x, y = blobs(30, (32, 32), 3)
    np.savez("grey.npz", x=x, y=y)
    torch.save(state := Blueprint(name, (3, 32, 32), 1000).network().state_dict(), "imagenet.pt")
    run = frozen_fit(data="grey.npz", model=name, weights="imagenet.pt")
    saved, first = saved_weights(run.folder.path), next(iter(state))
    assert torch.equal(saved[f"net.{first}"], state[first])
    assert saved["mean"].flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert load(run.folder.path).predict(run.data.test.x[:]).shape == (6, 3)


def test_timm_can_reach_the_model_hub():
    assert import_timm().models._hub.has_hf_hub()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_weights_are_never_unpickled_freely():
    torch.save({"0.weight": Trap()}, "trap.pt")
    assert "not safe to open" in refusal("fit", "--model", "support:convnet", "--weights", "trap.pt")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("resnet-19", "Unknown model"),
        ("missing.py:make", "no file missing.py"),
        ("support:absent", "nothing called 'absent'"),
        ("support:load_digit_arrays", "must return a torch.nn.Module"),
        ("timm:nonesuch", "nonesuch"),
        ("torchvision:alexnet", "does not turn inputs of shape"),
    ],
)
def test_model_mistakes(model, message):
    assert message in refusal("fit", "--model", model)
