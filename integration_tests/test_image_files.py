"""Image folders and lists of images as people really lay them out."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from art_flat import InputError, runs
from art_flat.data import load_data, read_image

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def write_images(*folders, count=10, suffix="png"):
    for folder in folders:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = np.random.default_rng([index, *folder.encode()]).integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(f"{folder}/{Path(folder).name}{index}.{suffix}")


def total(data):
    return sum(len(split.y) for split in (data.train, data.validation, data.test) if split is not None)


def caveats(data):
    return {note.kind: note for note in data.notes if hasattr(note, "kind")}


@pytest.mark.parametrize(
    ("train", "test"),
    [("TrainImages", "TestImages"), ("seg_train/seg_train", "seg_test/seg_test"), ("v1/trainset", "v1/eval")],
)
def test_usual_names_of_split_folders(train, test):
    write_images(f"set/{train}/cat", f"set/{train}/dog")
    write_images(f"set/{test}/Cat", f"set/{test}/dog", count=3)
    data = load_data("set")
    assert data.classes == ["cat", "dog"] and (len(data.test.y), total(data)) == (6, 26)
    assert "'cat' = 'Cat'" in caveats(data)["merged-labels"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/a", "train/b", "final/a"], "not clear which split"),
        (["train/a", "train/b", "test/a", "test2/a"], "not clear which split"),
        (["apprentissage/a", "apprentissage/b", "essai/a", "essai/b"], "either could be the classes"),
        (["a/train", "a/test", "b/train", "b/test"], "either could be the classes"),
        (["train", "test"], "no class folders"),
    ],
)
def test_layouts_that_could_be_misread_are_refused(folders, message):
    write_images(*(f"set/{folder}" for folder in folders), count=2)
    with pytest.raises(InputError, match=message):
        load_data("set")


def test_links_are_followed_and_nothing_is_passed_over_uncounted():
    write_images("set/a", "set/b", "elsewhere")
    Path("set/a/more").symlink_to(Path("elsewhere").resolve())
    Path("set/a/loop").symlink_to(Path("set").resolve())
    Path("set/b/b0.png").rename("set/b/no-ending")
    Path("set/b/b1.png").rename("set/loose.png")
    Path("set/b/notes.txt").write_text("about")
    data = load_data("set")
    assert total(data) == 29 and caveats(data)["skipped-files"].startswith("2 files")
    Path("set/b/photo.HEIC").write_bytes(b"\0")
    with pytest.raises(InputError, match="photo.HEIC is a kind of image that cannot be read"):
        load_data("set")


@pytest.mark.parametrize(("white", "dtype"), [(1, "f4"), (255, "f4"), (1023, "u2"), (4095, "u2"), (65535, "i4")])
def test_deep_images_fill_the_range(white, dtype):
    Image.fromarray((RAMP * white).astype(dtype)).save("scan.tif")
    assert np.abs(read_image("scan.tif", (8, 8))[..., 0] - 255 * RAMP).max() <= 1


def test_deep_images_share_one_white_in_training_and_serving():
    for index in range(20):
        (folder := Path("scans", ["dark", "bright"][index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray((RAMP * [200, 4000][index % 2] + index).astype("u2")).save(folder / f"{index}.png")
    run = runs.fit(data="scans", epochs=1, method="fgsm", extras=False, verbose=False, out="run")
    assert run.metadata.white_level == 4095 and run.data.train.x[:].max((1, 2, 3)).min() < 0.06
    assert runs.read_images("run", ["scans/dark/0.png"]).max() == pytest.approx(200 / 4095, abs=0.004)
    Image.fromarray((RAMP * 2 - 1).astype("f4")).save("signed.tif")
    with pytest.raises(InputError, match="run from -1 to 1"):
        read_image("signed.tif", (8, 8))


@pytest.mark.parametrize("size", [0, 2000, 100_000])
def test_absurd_sizes_are_refused(size):
    write_images("set/a", "set/b", count=3)
    with pytest.raises(InputError, match="image_size"):
        load_data("set", image_size=size)


@pytest.mark.parametrize("cell", ["photos/{0}/{0}{1}.png", r"photos\{0}\{0}{1}.png", "{0}{1}.png", "{0}{1}"])
def test_a_table_of_file_names_equals_the_folder(cell):
    write_images("photos/a", "photos/b")
    rows = [f"{cell.format(name, index)},{name}" for name in "ab" for index in range(10)]
    Path("labels.csv").write_text("\n".join(["file,label", *rows]))
    listed, folder = load_data("labels.csv", label="label"), load_data("photos")
    assert np.array_equal(listed.test.x[:], folder.test.x[:]) and np.array_equal(listed.test.y, folder.test.y)
    Path("photos/b/b3.png").unlink()
    with pytest.raises(InputError, match="line 15: .* names no image"):
        load_data("labels.csv", label="label")


def test_a_table_of_file_names_may_give_the_splits():
    write_images("photos/a", "photos/b")
    rows = [f"{name}{i}.png,{name},{'test' if i < 3 else 'Train'},8" for name in "ab" for i in range(10)]
    Path("lists").mkdir()
    Path("lists/all.csv").write_text("\n".join(["file,label,split,width", *rows]))
    settings = {"epochs": 1, "method": "fgsm", "extras": False, "verbose": False}
    run = runs.fit(data="lists/all.csv", label="label", image_dir="photos", out="run", **settings)
    assert len(run.data.test.y) == 6 and runs.evaluate_target("run", attacks=["fgsm"], verbose=False)[0].examples == 6
