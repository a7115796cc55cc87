"""Tables with categories and gaps: their encoding, the limits on their columns, and serving."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import cli_json

from art_flat import InputError, evaluate, load, runs
from art_flat.data import load_data
from art_flat.settings.encoding import Change, Column, Encoding
from art_flat.settings.radii import Limits, read_bounds, read_eps

TABLE = Encoding(
    columns=[
        Column(name="amount", fill=7, gaps=True),
        Column(name="country", categories=["DE", "FR"]),
        Column(name="api_read", flag=True),
        Column(name="api_write", flag=True),
        Column(name="age"),
    ]
)
SPREAD = [100, 1, 1, 1, 1, 1, 10]


def payments(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    fraud = rng.random(rows) < 0.3
    amount = (rng.normal(300, 40, rows) + 250 * fraud).round(2)
    columns = {
        "amount": np.where(rng.random(rows) < 0.1, np.nan, amount),
        "country": np.where(fraud & (rng.random(rows) < 0.6), "XX", rng.choice(["DE", "FR", None], rows)),
        "new": rng.random(rows) < 0.5,
        "age": rng.integers(18, 80, rows),
    }
    return pd.DataFrame(columns).assign(y=np.where(fraud, "fraud", "fine"))


def test_the_encoding_comes_from_the_training_rows_alone():
    train = pd.DataFrame({"size": [1.5, None, 3.5, 9.5], "colour": ["red", "Red ", "blue", None], "y": list("abab")})
    test = pd.DataFrame({"size": [None, 1000], "colour": ["green", "BLUE"], "y": list("ab")})
    data = load_data({"train": train, "test": test}, label="y")
    assert [name.lower() for name in data.columns[2:4]] == ["colour=blue", "colour=red"]
    assert data.train.x[:].tolist() == [[1.5, 0, 0, 1, 0], [3.5, 1, 0, 1, 0], [3.5, 0, 1, 0, 0], [9.5, 0, 0, 0, 1]]
    assert sorted(data.test.x[:].tolist()) == [[3.5, 1, 0, 0, 0], [1000, 0, 1, 0, 0]]
    assert "unseen-categories" in [getattr(note, "kind", None) for note in data.notes]


def test_codes_are_categories_on_request_and_rare_ones_share_no_input():
    frame = pd.DataFrame({"shop": np.r_[np.arange(150), np.arange(650) % 100], "x": np.arange(800) / 7})
    data = load_data((frame, np.arange(800) % 2), categories="shop")
    assert len(data.columns) == 101 and data.columns[0] == "shop=0" and data.encoding.columns[0].discrete


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("0.1std", [10, 0, 0, 0, 0, 0, 1]),
        (2, [2, 0, 0, 0, 0, 0, 2]),
        ("AGE=1,*=3", [3, 0, 0, 0, 0, 0, 1]),
        ("api_*=1,api_write=0,*=0", [0, 0, 0, 0, 1, 0, 0]),
        ("**=1,age=0", [1, 0, 1, 1, 1, 1, 0]),
        ({"amount": 1, "age": 2, "country": 1}, [1, 0, 1, 1, 0, 0, 2]),
    ],
)
def test_categories_flags_and_gaps_move_only_when_named(spec, expected):
    assert read_eps(spec, TABLE, SPREAD, 1) == pytest.approx(expected)


def test_directions_shares_and_whole_numbers():
    limits = read_eps("a=-50:0, b=10%, c=2 whole, d=0:0.5std, e=-5%:20% int", list("abcde"), [8] * 5, 1)
    assert limits == Limits(
        down=[50, 0.1, 2, 0, 0.05],
        up=[0, 0.1, 2, 4, 0.2],
        relative=[False, True, False, False, True],
        whole=[False, False, True, False, True],
    )
    assert read_bounds("0:", TABLE)[1] == [np.inf, 1, 1, 1, np.inf, np.inf, np.inf]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("amount=5:10,*=0", "includes 0"),
        ("amount=-1,*=0", "at least 0"),
        ("amount=-10%:5,*=0", "shares of the value, or neither"),
        ("amuont=1,*=0", "Did you mean 'amount'"),
        ("amount=1", "no value for age"),
    ],
)
def test_radius_mistakes(spec, message):
    with pytest.raises(InputError, match=message):
        read_eps(spec, TABLE, SPREAD, 1)


def test_a_table_in_which_nothing_could_move_is_refused():
    with pytest.raises(InputError, match="nothing could be attacked"):
        read_eps("0.1std", Encoding(columns=TABLE.columns[1:4]), [1] * 4, 1)


def test_changes_are_told_in_raw_columns():
    changes = TABLE.changes([7, 1, 0, 1, 0, 1, 30.1], [9, 1, 0, 1, 0, 1, 32])
    assert changes[:2] == [Change("amount", None, None, False), Change("country", "FR", "FR", False)]
    assert changes[-1] == Change("age", 30.1, 32, True)


def test_a_raw_table_is_trained_attacked_within_its_limits_and_served():
    frame = payments()
    frame.to_excel("payments.xlsx", index=False)
    threat = ["--eps", "amount=-25%:0,age=3 whole"]
    result = cli_json(
        "fit", "--attacks", "fgsm", "--data", "payments.xlsx", "--label", "y", *threat, "--epochs", 6, "--out", "run"
    )
    assert "fixed-columns" in result["evaluation"]["warning_kinds"] and result["evaluation"]["clean"] > 0.85

    rows = payments(200, seed=1)
    x, y = runs.encode_rows("run", rows.iloc[:, ::-1]), (rows.y == "fraud").to_numpy(int)
    logits = torch.export.load("run/model.pt2").module()(torch.from_numpy(x)).detach().numpy()
    assert logits == pytest.approx(load("run").predict(x), abs=1e-4) and (logits.argmax(1) == y).mean() > 0.85
    one = runs.encode_rows("run", {"amount": "n/a", "country": "fr", "new": "TRUE", "age": "41"})
    assert one[0, 1:].tolist() == [1, 0, 1, 0, 0, 1, 41]

    metadata = runs.RunFolder.open("run").metadata()
    found = evaluate(load("run"), x, y, eps=metadata.eps, attacks=["pgd"], adversarial=True, verbose=False).adversarial
    before, moved = x[found.rows], found.x - x[found.rows]
    assert moved[:, 0].min() < -1 and (moved[:, 0] <= 0).all() and (moved[:, 0] >= -0.2501 * before[:, 0]).all()
    assert not moved[:, 1:-1].any() and set(moved[:, -1]) <= set(range(-3, 4))
    gaps = x[x[:, 1] == 1]
    assert np.array_equal(load("run").predict(gaps), load("run").predict(gaps - 99 * np.eye(8, dtype="float32")[0]))

    rows.to_csv("new.csv", index=False)
    again = cli_json("evaluate", "run", "--data", "new.csv", "--eps", "amount=10%,age=0", "--attacks", "fgsm")
    assert again["clean"] == pytest.approx((logits.argmax(1) == y).mean()) and "fixed-columns" in again["warning_kinds"]
    with pytest.raises(InputError, match="fractions there"):
        runs.fit(data=frame, label="y", eps="amount=5 whole,*=0", out="other")
