"""Models as they come: from Hugging Face, as objects, with their own class order; and the weights that go back."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import blobs, cli_json, convnet, refusal, saved_weights, trained, wrap
from torch.utils.data import TensorDataset

from art_flat import InputError, load, runs
from art_flat.models.definition import definition
from art_flat.runs.rebuilding import blueprint_for

NAMES = np.array(["zero", "one", "two"])
FROZEN = {"lr": 1e-30, "epochs": 1, "method": "standard", "ema": None, "extras": False, "verbose": False}


def evaluated(target, **settings):
    return runs.evaluate_target(target, attacks=["fgsm"], verbose=False, **settings)[0]


def hub_folder(kind, backbone=False):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    steps = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.3, 0.2]}
    if kind == "resnet":
        size = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8, **steps)
    elif kind == "vit":
        processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, **steps)
    else:
        crop = {"height": 16, "width": 16}
        processor = transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size=crop, **steps)
    config = transformers.AutoConfig.for_model(kind, id2label=dict(enumerate(NAMES.tolist())), **size)
    model = (transformers.AutoModel if backbone else transformers.AutoModelForImageClassification).from_config(config)
    model.save_pretrained("hub")
    processor.save_pretrained("hub")
    return model.eval(), processor


def photos(size):
    x, y = blobs(30, (3, 4, 3), 3)
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (folder := Path("photos", NAMES[label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(folder / f"{index}.png")
    return sorted(Path("photos").glob("*/*"))


@pytest.mark.parametrize(("kind", "size"), [("vit", (40, 30)), ("resnet", (40, 30)), ("dinov2", (10, 8))])
def test_a_hugging_face_model_gets_its_own_preprocessing_and_class_order(kind, size):
    model, processor = hub_folder(kind)
    files, seen = photos(size), []
    run = runs.fit(data="photos", model="hub", out="run", **FROZEN)
    assert run.metadata.classes == NAMES.tolist() and run.metadata.shape[1:] == min(size[::-1], (16, 16))
    shutil.rmtree("hub")
    reopened = load("run")
    reopened.model.net.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    logits = reopened.predict(runs.read_images("run", files))
    expected = processor([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]
    assert (seen[0] - expected).abs().max() < 2 / 255 / 0.2
    model.load_state_dict(torch.load("run/weights.pt", weights_only=True))
    assert logits == pytest.approx(model(seen[0]).logits.detach().numpy(), abs=1e-5)


def test_a_backbone_gets_a_head_in_training_and_is_refused_in_evaluation():
    hub_folder("vit", backbone=True)
    x, y = blobs(60, (3, 6, 6), 3)
    np.savez("set.npz", x=x, y=y)
    assert "no head" in refusal("evaluate", "hf:hub", "--weights", "pretrained", "--data", "set.npz", "--eps", 0.01)
    cli_json(
        "fit",
        "--attacks",
        "fgsm",
        "--data",
        "set.npz",
        "--model",
        "hub",
        "--input-size",
        8,
        "--epochs",
        1,
        "--out",
        "run",
    )
    inputs, folder = torch.from_numpy(x[:5]) / 255, runs.RunFolder.open("run")
    expected = load("run").model(inputs)
    torch.testing.assert_close(torch.export.load("run/model.pt2").module()(inputs), expected)
    metadata, standalone = folder.metadata(), {}
    exec(definition(blueprint_for(folder.config(), metadata), metadata.mean, metadata.std, "m")["m.py"], standalone)
    (copy := standalone["build"]()).load_state_dict(saved_weights("run"))
    torch.testing.assert_close(copy.eval()(inputs), expected)


@pytest.fixture
def production(digits):
    """A good model whose classes are not in alphabetical order, and its data with labels by name."""
    x, y = (part[digits[1] < 3] for part in digits)
    trained(wrap(model := convnet(3), nb_classes=3), x, y, "standard", epochs=2)
    np.savez("named.npz", x=x, y=NAMES[y])
    torch.save(model.state_dict(), "bare.pt")
    torch.save({"model": model.state_dict(), "class_to_idx": {"one": 1, "two": 2, "zero": 0}}, "told.pt")
    return {"data": "named.npz", "model_settings": {"outputs": 3}, "eps": 0.01}


def test_the_class_order_of_existing_weights(production):
    assert evaluated("support:convnet", weights="told.pt", **production).clean > 0.95
    assert evaluated("support:convnet", weights="bare.pt", classes=NAMES.tolist(), **production).clean > 0.95
    with pytest.raises(InputError, match="in the order zero,one,two"):
        evaluated("support:convnet", weights="bare.pt", **production)
    run = runs.fit(model="support:convnet", weights="bare.pt", out="run", **production, **FROZEN)
    assert run.metadata.classes == NAMES.tolist() and "class-order" in [caveat.kind for caveat in run.warnings]
    assert evaluated("run").clean > 0.95
    assert evaluated("support:convnet", weights="run/weights.pt", **production).left_out > 300


@pytest.mark.parametrize("outputs", [3, 10])
def test_weights_for_other_classes_are_not_evaluated_through_a_new_head(production, outputs):
    torch.save({"state_dict": convnet(outputs).state_dict(), "classes": list("abcdefghij")[:outputs]}, "other.pt")
    with pytest.raises(InputError, match="no head for these 3 classes"):
        evaluated("support:convnet", weights="other.pt", **production | {"model_settings": {"outputs": outputs}})


class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = convnet()

    def forward(self, x):
        return {"logits": self.net(x)}


def test_a_model_object_and_a_dataset(digits):
    x, y = (part[:400] for part in digits)
    model, dataset = Wrapped(), TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    run = runs.fit(model=model, data=dataset, eps=0.02, epochs=2, out="run", attacks=["fgsm"], verbose=False)
    assert torch.equal(model.net[0].weight, Wrapped().net[0].weight)
    model.load_state_dict(torch.load("run/weights.pt", weights_only=True))
    expected = model.eval()(torch.from_numpy(x))["logits"].detach().numpy()
    for reopened in (load("run"), load("run", model=Wrapped())):
        assert reopened.predict(x) == pytest.approx(expected, abs=1e-4)
    assert evaluated("run", data=(x, y)).data_sha256 == run.report.data_sha256
    assert evaluated("run", data=(digits[0][:500], digits[1][:500])).left_out == run.metadata.train_examples
    assert "passed from Python" in refusal("evaluate", "run")
