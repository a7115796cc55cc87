"""What goes into a batch: dicts, extra data and augmentation."""

import sys

import numpy as np
import pytest
import torch
from support import convnet, flat_weights, trained, trainer_for, wrap
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from art_flat import InputError
from art_flat.core.threat import Threat
from art_flat.data.augment import augmentation
from art_flat.data.checks import Expected
from art_flat.data.extra import with_extra
from art_flat.data.sources import Layout, source_for
from art_flat.runtime.hardware import Hardware
from art_flat.settings.augment import augment_text

CPU = torch.device("cpu")
THREAT = Threat.build(0.1, "inf", (0, 1), (1, 8, 8), CPU)
EXPECTED = Expected((1, 8, 8), 10, THREAT)


class Records(Dataset):
    def __init__(self, x, y, keys):
        self.x, self.y, self.keys = x, y, keys

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return {"image_id": index, self.keys[0]: self.x[index], self.keys[1]: self.y[index]}


@pytest.mark.parametrize("keys", [("pixel_values", "labels"), ("img", "target")])
def test_dict_batches_train_as_pairs_do(digits, keys):
    x, y = (part[:64] for part in digits)
    pairs = trained(wrap(convnet()), DataLoader(list(zip(x, y, strict=True)), 32), None, "fgsm")
    assert torch.equal(trained(wrap(convnet()), DataLoader(Records(x, y, keys), 32), None, "fgsm"), pairs)
    with pytest.raises(InputError, match="This one has: image_id, photo"):
        trained(wrap(convnet()), Records(x, y, ("photo", "label")), None)


def test_no_workers_are_forked_for_tensors_on_a_device(monkeypatch):
    asked = []
    monkeypatch.setattr(Hardware, "loader_workers", lambda *_: 2)
    monkeypatch.setattr("art_flat.data.sources._loader_source", lambda loader, *_: asked.append(loader.num_workers))
    for device in ("cpu", "meta"):
        source_for(Records(torch.zeros(4, 1, 8, 8, device=device), [0] * 4, "xy"), None, 2, EXPECTED, Layout(CPU))
    assert asked == [2, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="Workers are used only where forking is safe.")
def test_workers_read_a_dataset_that_cannot_be_pickled(digits, monkeypatch):
    class Local(Records):
        pass

    data = Local(digits[0][:64], digits[1][:64], "xy")
    alone = trained(wrap(convnet()), data, None, "fgsm")
    monkeypatch.setattr(Hardware, "loader_workers", lambda *_: 1)
    assert torch.equal(trained(wrap(convnet()), data, None, "fgsm"), alone)


@pytest.mark.parametrize(("share", "world"), [(0.7, 1), (0.25, 2), (0.01, 1)])
def test_extra_data_takes_its_share_of_every_batch(share, world):
    own = np.zeros((2003, 1, 8, 8), "float32"), np.zeros(2003, int)
    labels = 1 + np.arange(900) % 9
    np.savez("extra.npz", image=np.tile(20 * labels.astype("uint8")[:, None, None, None], (1, 8, 8, 1)), label=labels)
    drawn = []
    for rank in range(world):
        layout = Layout(CPU, rank, world)
        source = with_extra(source_for(*own, 40, EXPECTED, layout), "extra.npz", share, EXPECTED, layout)
        batches = list(source.batches(0, np.random.default_rng(0)))
        assert len(batches) == source.steps
        assert all(abs(int((y > 0).sum()) - share * len(y)) < 1 for _, y, _ in batches)
        assert all(torch.allclose(x[:, 0, 0, 0] * 255, 20.0 * y) for x, y, _ in batches)
        drawn.append(torch.cat([y for _, y, _ in batches]))
        assert (drawn[-1] > 0).float().mean() == pytest.approx(share, abs=0.005)
    assert world == 1 or not torch.equal(drawn[0][:900], drawn[1][:900])


def test_a_run_with_extra_data_and_transforms_resumes_exactly(digits):
    x, y = digits
    np.save("extra.npy", x[200:])
    extra = np.load("extra.npy", mmap_mode="r"), np.eye(10)[y[200:]] * 0.9 + 0.01

    def fit(**options):
        trainer = trainer_for(classifier := wrap(convnet()), "fgsm", augment=v2.MixUp(num_classes=10))
        trainer.fit(x[:96], y[:96], 32, 3, **{"extra_data": extra, "extra_share": 0.4} | options)
        return flat_weights(classifier)

    fit(checkpoint_dir="saved", callbacks=[lambda record: True])
    with pytest.raises(InputError, match="data"):
        fit(checkpoint_dir="saved", extra_share=0.5)
    assert torch.equal(fit(checkpoint_dir="saved"), fit()) and not torch.equal(fit(), fit(extra_data=None))


@pytest.mark.parametrize("choice", ["cutmix", v2.CutMix(num_classes=10), v2.MixUp(num_classes=10)])
def test_mixed_labels_follow_the_pixels(choice):
    torch.manual_seed(0)
    y = torch.arange(10)
    mix = augmentation(choice, (1, 8, 8), 10, THREAT)
    x, mixed = mix((y / 9)[:, None, None, None].expand(-1, 1, 8, 8), y)
    assert torch.allclose(x.mean((1, 2, 3)), mixed @ (y / 9), atol=1e-5) and mixed.amax(1).min() < 0.99
    assert mix.capturable == (choice == "cutmix")


@pytest.mark.parametrize(
    ("transform", "message"),
    [(v2.Normalize([0.5], [0.2]), "outside clip_values"), (v2.Resize(4), "keep the inputs' shape"), (abs, "labels")],
)
def test_transforms_that_would_spoil_the_batch_are_refused(digits, transform, message):
    with pytest.raises(InputError, match=message):
        augmentation(transform, (1, 8, 8), 10, THREAT)(*(torch.from_numpy(part[:8]) for part in digits))


@pytest.mark.parametrize("choice", ["crop, flip", " FLIP crop", ["crop", " flip"], "crop + flip,", True, "on"])
def test_no_spelling_flips_digits(choice):
    assert augment_text(choice) == "crop+flip" and augment_text(choice, "svhn") == "crop"
