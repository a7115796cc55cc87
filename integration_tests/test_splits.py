"""Held out means held out: splits, samples, and recognising training examples by content."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import blobs, cli_json, refusal

from art_flat import InputError, runs
from art_flat.data import load_data
from art_flat.data.examples import Examples
from art_flat.data.sampling import sample_rows


def noise_table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(rows, 6)).round(3)).add_prefix("c").assign(y=rng.integers(2, size=rows))


def inputs(split):
    return {row.tobytes() for row in split.x[:]}


def quick_fit(out="run", **settings):
    return runs.fit(out=out, **{"epochs": 1, "method": "fgsm", "extras": False, "verbose": False} | settings)


def evaluated(target="run", **settings):
    return runs.evaluate_target(target, attacks=["fgsm"], verbose=False, **settings)[0]


@pytest.mark.parametrize("seed", range(6))
def test_identical_inputs_stay_on_one_side_even_with_different_labels(seed):
    rng = np.random.default_rng(seed)
    source = np.repeat(np.arange(150), rng.integers(1, 6, 150))
    source = rng.permutation(np.concatenate([source, np.zeros(200 * (seed % 2), dtype=int)]))
    y = np.where(rng.random(len(source)) < 0.1, rng.integers(3, size=len(source)), source % 3)
    data = load_data((rng.normal(size=(150, 4))[source], y))
    train, validation, test = map(inputs, (data.train, data.validation, data.test))
    assert not (train & validation or train & test or validation & test)
    assert sum(len(split.y) for split in (data.train, data.validation, data.test)) == len(y)
    assert np.abs(np.bincount(data.test.y) - 0.2 * np.bincount(y)).max() < 15


def test_copies_under_different_ids_are_still_copies():
    pd.concat([noise_table()] * 3).assign(CustomerId=np.arange(600) * 37).to_csv("table.csv", index=False)
    data = load_data("table.csv", label="y")
    assert len(data.test.y) > 110 and not inputs(data.train) & inputs(data.test)


def test_too_few_distinct_inputs_are_refused():
    with pytest.raises(InputError, match="too few distinct"):
        load_data((np.eye(2)[np.arange(50) % 2], np.arange(50) % 2))


def test_fingerprints_follow_the_values_and_not_their_storage():
    x, _ = blobs(20, (3, 5, 4))
    forms = [
        Examples.of(x, divisor=255),
        Examples.of(x.transpose(0, 2, 3, 1), divisor=255, channels_last=True),
        Examples.of(x * np.float32(1 / 255)),
        Examples.of(x.astype(np.float64), divisor=255),
    ]
    assert len({form.fingerprints.tobytes() for form in forms}) == 1 and len(set(forms[0].fingerprints)) == 20
    signed_zero, tiny = (Examples.of(np.array([[0.0, 1], [other, 1]])).fingerprints for other in (-0.0, 1e-9))
    assert signed_zero[0] == signed_zero[1] and tiny[0] != tiny[1]


@pytest.mark.parametrize("count", [3, 10, 100])
def test_a_sample_keeps_the_shares_and_has_every_class(count):
    y = np.repeat([0, 1, 2], [700, 290, 10])
    x = Examples.of(np.arange(1000)[:, None])
    rows = sample_rows(x, np.eye(3)[y], count)
    assert len(set(rows)) == count and np.bincount(y[rows]).min() >= 1
    assert np.abs(np.bincount(y[rows]) - count * np.array([0.7, 0.29, 0.01])).max() < 1.5
    assert sample_rows(Examples(x.store, x.rows, official=True), y, count).tolist() == list(range(count))


def test_an_own_test_split_loses_the_examples_that_were_trained_on():
    x, y = blobs(150, (1, 6, 6))
    np.savez(
        "set.npz", x_train=x[:100], y_train=y[:100], x_test=x[70:], y_test=y[70:], x_val=x[90:110], y_val=y[90:110]
    )
    data = load_data("set.npz", validation=0)
    assert len(data.test.y) == 50 and data.validation is None
    result = cli_json(
        "fit", "--attacks", "fgsm", "--data", "set.npz", "--epochs", 1, "--validation", 0, "--out", "run"
    )["evaluation"]
    assert (result["examples"], result["left_out"]) == (50, 30) and "trained-on" in result["warning_kinds"]
    assert evaluated().left_out == 30
    np.savez("seen.npz", x=x[:100] / 255, y=y[:100])
    assert "All 100 examples" in refusal("evaluate", "run", "--data", "seen.npz")


def test_training_rows_are_known_in_any_file_and_to_later_runs():
    noise_table().to_csv("first.csv", index=False)
    trained = quick_fit(data="first.csv", label="y").metadata.train_examples
    Path("first.csv").unlink()
    mixed = pd.concat([noise_table(), noise_table(50, seed=1)]).sample(frac=1, random_state=0)
    mixed.iloc[:, ::-1].to_parquet("mixed.parquet")
    report = evaluated(data="mixed.parquet")
    assert (report.left_out, report.examples) == (trained, 250 - trained)
    noise_table(seed=2).to_csv("second.csv", index=False)
    quick_fit("tuned", data="second.csv", label="y", weights="run")
    assert evaluated("tuned", data="mixed.parquet").left_out == trained
    hashes = np.load("run/trained-on.npy")
    assert hashes.shape == (trained,) and np.array_equal(hashes, np.sort(hashes))


def test_extra_data_counts_as_trained_on():
    x, y = blobs(100, (1, 6, 6))
    np.savez("set.npz", x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:])
    np.savez("more.npz", image=x[85:], label=y[85:])
    quick_fit(data="set.npz", extra_data="more.npz")
    assert evaluated().left_out == 15


NOT_FEATURES = {
    "Unnamed: 0": np.tile(np.arange(100), 2),
    "n": np.arange(1, 201),
    "serial": np.random.default_rng(0).choice(600, 200, replace=False) + 10**9,
    "orderID": np.random.default_rng(0).integers(10**6, size=200),
    "reference": [f"TX-{number:x}" for number in range(200)],
    "when": pd.date_range("2020-01-01", periods=200).strftime("%d %b %Y"),
}


@pytest.mark.parametrize("name", NOT_FEATURES)
def test_row_numbers_and_identifiers_are_not_features(name):
    rng = np.random.default_rng(1)
    real = {"income": rng.choice(10**6, 200, replace=False), "store_id": rng.integers(5, size=200)}
    noise_table().assign(**real, **{name: NOT_FEATURES[name]}).to_csv("table.csv", index=False)
    data = load_data("table.csv", label="y")
    assert data.columns[6:] == ["income", "store_id"]
    assert [note.endswith(f": {name}.") for note in data.notes if getattr(note, "kind", "") == "identifier"] == [True]
    assert load_data("table.csv", label="y", keep=[name]).encoding.columns[-1].name == name


def test_an_array_that_numbers_its_rows_is_refused():
    table = noise_table()
    x = np.c_[table.c0, np.arange(200)[::-1], np.arange(200) % 150]
    with pytest.raises(InputError, match="^Column 1 of the inputs"):
        load_data((x, table.y))
    assert load_data((x, table.y), keep="1").shape == (3,)


FORMAT_1 = Path(__file__).parent / "format-1-table"


@pytest.mark.parametrize("finished", [True, False])
def test_a_format_1_run_keeps_its_splits_and_columns(finished):
    """Its table has an id column, repeated rows, labels that differ in case, and 1.250 beside 950."""
    shutil.copytree(FORMAT_1, "run")
    shutil.move("run/table.csv", "table.csv")
    if not finished:
        Path("run/model.pt").unlink()
        run = runs.fit(out="run", resume=True, extras=False, verbose=False)
        assert run.finished and run.data.columns == ["id", "amount", "flag"] and len(run.data.train.y) == 44
    report = evaluated()
    assert report.examples + report.left_out == 12 and report.left_out > 0 and len(report.by_class) == 2
    pd.read_csv("table.csv", sep=";", dtype=str).iloc[::-1].to_csv("other.csv", index=False)
    assert evaluated(data="other.csv").left_out >= 44
