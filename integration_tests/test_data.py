"""Named data sets, arrays and image folders as people really save them."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from support import blobs, cli_json, python, refusal
from torchvision import datasets

from art_flat import InputError
from art_flat.data import load_data, read_image
from art_flat.runs import RunFolder


@pytest.mark.parametrize(("name", "folder"), [("mnist", "MNIST"), ("Fashion_MNIST", "FashionMNIST")])
def test_idx_files(name, folder):
    x, y = blobs(40, (28, 28), 10)
    (raw := Path("cache", folder, "raw")).mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 40, 28, 28) + x.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 40) + y.astype(np.uint8).tobytes())
    data = load_data(name)
    assert np.allclose(data.test.x[:], x[:, None] / 255) and np.array_equal(data.test.y, y) and len(data.classes) == 10


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100", 100)])
def test_cifar_pickles(name, classes, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    kind, (x, y) = getattr(datasets, name.upper()), blobs(100, (3, 32, 32), classes)
    (folder := Path("cache", kind.base_folder)).mkdir(parents=True)
    for file, _ in kind.train_list + kind.test_list:
        content = {"data": x.reshape(100, -1), "labels" if classes == 10 else "fine_labels": y.tolist()}
        (folder / file).write_bytes(pickle.dumps(content))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: [f"c{i}" for i in range(classes)]}))
    data = load_data(name)
    assert (
        np.allclose(data.test.x[:], x / 255)
        and np.array_equal(data.test.y, y)
        and data.classes[-1] == f"c{classes - 1}"
    )
    # These files repeat their training images, and an official test set stays whole all the same.
    result = cli_json("fit", "--data", name, "--epochs", 1, "--limit", 100, "--attacks", "fgsm", "--out", "run")
    assert result["evaluation"]["examples"] == 100 and "benchmark-overlap" in result["evaluation"]["warning_kinds"]
    assert np.array_equal(data.test.sample(7).y, y[:7])


def test_svhn_maps_label_ten_to_zero_and_is_never_flipped(monkeypatch):
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda _: True)
    monkeypatch.setattr(datasets.SVHN, "download", lambda _: None)
    x, y = blobs(40, (3, 32, 32), 10)
    Path("cache").mkdir()
    for split in ("train", "test"):
        savemat(f"cache/{split}_32x32.mat", {"X": x.transpose(2, 3, 1, 0), "y": np.where(y, y, 10)[:, None]})
    data = load_data("svhn")
    assert np.allclose(data.test.x[:], x / 255) and np.array_equal(data.test.y, y)
    cli_json("fit", "--recipe", "flat-paper", "--data", "svhn", "--epochs", 1, "--set", "model.width=2", "--out", "run")
    assert RunFolder.open("run").config().augment == "crop"


def test_a_failed_download_names_the_fix(monkeypatch):
    def offline(*_):
        raise OSError("no route to host")

    monkeypatch.setattr(datasets.CIFAR10, "download", offline)
    assert "--data-dir" in refusal("fit", "--data", "cifar10")
    assert not list(Path().glob("runs/*"))


FORMS = {
    "channels last": lambda x, y: (x.transpose(0, 2, 3, 1), y),
    "float": lambda x, y: (x / 255, y[:, None].astype(float)),
    "float 0..255": lambda x, y: (x.astype(np.float32), np.eye(3)[y]),
    "fortran, big-endian": lambda x, y: (np.asfortranarray(x.astype(">i2")), y + 1),
    "named labels": lambda x, y: (x, np.array(["a", "b", "c"])[y]),
}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_array_forms_agree(form, mapped, monkeypatch):
    x, y = blobs(60, (3, 9, 8), 3)
    np.savez("clean.npz", x=x, y=y)
    clean = load_data("clean.npz")
    if mapped:
        monkeypatch.setattr("art_flat.data.array_files._IN_MEMORY_BYTES", 0)
    x, y = FORMS[form](x, y)
    np.savez("plain.npz", X_Train=x, Y_train=y)
    np.savez_compressed("packed.npz", x=x, y=y)
    Path("folder").mkdir()
    np.save("folder/x.npy", x)
    np.save("folder/y.npy", y)
    for data in (
        *map(load_data, ["plain.npz", "packed.npz", "folder"]),
        load_data("folder/x.npy", label="folder/y.npy"),
    ):
        assert np.allclose(data.train.x[:], clean.train.x[:]) and np.array_equal(data.train.y, clean.train.y)
        assert data.train.x.in_memory != mapped


@pytest.mark.parametrize(
    "keys",
    [
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "Xtr Ytr Xte Yte",
        "training_data training_targets x_eval y_eval",
    ],
)
def test_usual_spellings_of_arrays(keys):
    x, y = blobs(40, (6, 6))
    np.savez("set.npz", **dict(zip(keys.split(), [x[:30], y[:30], x[30:], y[30:]], strict=True)), classes=["b", "a"])
    data = load_data("set.npz")
    assert np.allclose(data.test.x[:][:, 0], x[30:] / 255) and data.classes == ["b", "a"]


def test_no_array_is_passed_over_in_silence(caplog):
    x, y = blobs(40, (6, 6))
    np.savez("set.npz", x=x, y=y, image_ids=np.arange(40))
    assert load_data("set.npz").shape == (1, 6, 6) and "image_ids" in caplog.text
    np.savez("set.npz", x=x, y=y, x_final=x[:9], y_final=y[:9])
    with pytest.raises(InputError, match="x_final, which may be a split"):
        load_data("set.npz")


def test_bad_arrays_are_named():
    x, y = blobs(30, (1, 8, 8))
    np.savez("half.npz", x_train=x, y_train=y, x_test=x)
    np.savez("pickled.npz", x=np.array([{}, {}]), y=y[:2])
    np.savez("nan.npz", x=np.where(np.arange(30)[:, None, None, None] == 7, np.nan, x / 255), y=y)
    Path("cut.npz").write_bytes(Path("half.npz").read_bytes()[:500])
    np.save("x.npy", x)
    expected = {
        "half.npz": "not both",
        "pickled.npz": "never unpickled",
        "cut.npz": "cut.npz is damaged",
        "x.npy": "--label",
    }
    for file, message in (expected | {"nan.npz": "NaN", "nowhere": "no file or folder"}).items():
        assert message in refusal("fit", "--data", file)


def test_image_modes_and_rotation():
    grey = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    colour = np.dstack([grey] * 3)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(colour)).save("turned.png", exif=turned)
    Image.fromarray(grey).save("grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(grey).convert("P").save("palette.gif")
    Image.fromarray(colour).convert("RGBA").save("opaque.png")
    Image.fromarray(colour).convert("CMYK").save("print.tiff")
    for file in ("turned.png", "grey.png", "deep.png", "palette.gif", "opaque.png", "print.tiff"):
        assert np.array_equal(read_image(file, (6, 8)), colour), file
    Image.new("RGBA", (30, 11), (9, 9, 9, 0)).save("clear.png")
    assert (read_image("clear.png", (6, 8)) == 255).all()


def image_folder(root, count, classes=("bus", "train"), seed=0):
    x, y = blobs(count, (4, 4, 3), len(classes), seed)
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (folder := Path(root, classes[label])).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels).resize((16 + 4 * (index % 3),) * 2).convert(["RGB", "RGBA", "P"][index % 3])
        image.save(folder / f"{index}.{'JPG' if index % 3 == 0 else 'png'}")
        for stray in (".DS_Store", f"._{index}.png", "Thumbs.db"):
            (folder / stray).write_bytes(b"\0")
    Path(root, "notes.txt").write_text("about")


def test_an_image_folder_end_to_end():
    image_folder("photos", 100)
    result = cli_json("fit", "--data", "photos", "--epochs", 10, "--out", "run")
    metadata = RunFolder.open("run").metadata()
    assert metadata.classes == ["bus", "train"] and metadata.shape == (3, 24, 24)
    assert result["evaluation"]["examples"] == 20 and result["pgd"] > 0.9
    image_folder("more", 10, seed=1)
    assert cli_json("evaluate", "run", "--data", "more", "--attacks", "fgsm")["clean"] == 1
    Path("photos/bus/0.JPG").unlink()
    assert "has changed since training" in refusal("evaluate", "run")


@pytest.mark.parametrize("held", ["test", "Val"])
def test_split_folders_keep_the_test_split_out_of_validation(held):
    image_folder("set/Train", 40, ("a", "b"))
    image_folder(f"set/{held}", 6, ("a", "b"), seed=1)
    data = load_data("set", image_size=8)
    assert [len(split.y) for split in (data.train, data.validation, data.test)] == [36, 4, 6]
    assert data.validation.x.store is data.train.x.store
    image_folder(f"set/{held}", 1, ("c",))
    with pytest.raises(InputError, match="no training images: c"):
        load_data("set")


def test_a_corrupt_image_is_named():
    image_folder("photos", 30)
    broken = Path("photos/train/1.png")
    broken.write_bytes(broken.read_bytes()[:120])
    assert "photos/train/1.png" in refusal("fit", "--data", "photos", "--image-size", 16)


PEAK = """
import sys
from art_flat import runs
runs.fit(data=sys.argv[1], model="mlp", model_settings={"width": 4}, method="fgsm", epochs=1, batch_size=64,
         augment="none", extras=False, verbose=False)
# ru_maxrss would start from the parent process's.
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024)
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_peak_memory_follows_the_batch():
    x, y = blobs(2000, (3, 64, 64))
    np.savez("usual.npz", x=x, y=y)
    np.savez("tenfold.npz", x=np.concatenate([x ^ shift for shift in range(10)]), y=np.tile(y, 10))
    usual, tenfold = (float(python(PEAK, file)) for file in ("usual.npz", "tenfold.npz"))
    assert tenfold - usual < 0.4 * 9 * x.nbytes / 2**20
