"""Tables and recipes as people really save them, and threat models by column."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from support import cli_json, refusal

from art_flat import InputError, load
from art_flat.data import load_data
from art_flat.methods import PGD
from art_flat.recipes import read_recipe
from art_flat.runs import RunFolder

ROWS = [f"{20 + i},{i * 10.25},{['yes', 'no', 'NA'][i % 3]}" for i in range(30)]
CLEAN = "\n".join(["age,net income,Outcome", *ROWS, ""])
VARIANTS = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "title": "Outcome\nExported on Monday, by hand\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n23", "\n\n,,\n  \n23") + "\n\n",
    "spaces and case": CLEAN.replace(",", " , ").replace("Outcome", "OUTCOME").replace("yes", "Yes ", 2),
    "retyped labels": CLEAN.replace("no", "no.", 1).replace("yes", "ｙｅｓ", 1),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "row numbers": "\n".join(f"{i or ''},{line}" for i, line in enumerate(CLEAN.splitlines())),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
}


def read(text, **options):
    Path("table.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_data("table.csv", **({"label": "outcome"} | options))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_clean_result(variant):
    data, clean = read(VARIANTS[variant]), read(CLEAN)
    assert (data.classes, data.columns) == (["NA", "no", "yes"], ["age", "net income"])
    assert np.array_equal(data.train.x[:], clean.train.x[:]) and np.array_equal(data.train.y, clean.train.y)
    assert np.array_equal(data.train.x[:][:, 1], (data.train.x[:][:, 0] - 20) * 10.25)


PROBLEMS = {
    "line 5 has no label. Fill": CLEAN.replace("30.75,yes", "30.75,?"),
    "line 2: 'net income' is '0.0 kg'": re.sub(r"(\.\d+)", r"\1 kg", CLEAN),
    "line 5: 'net income' is '€30.75'": CLEAN.replace("30.75", "€30.75"),
    "line 5: 'net income' is '1,030'": CLEAN.replace(",", ";").replace("30.75", "1,030"),
    "line 5 has more fields": CLEAN.replace("30.75", "30,75"),
    "line 5 has no label": CLEAN.replace("30.75,yes", "30.75,"),
    "two columns called 'age'": CLEAN.replace("net income", "Age"),
    "Unknown column 'outcome'": CLEAN.replace("Outcome", "result"),
    "not UTF-8": CLEAN.encode("utf-16"),
    "no header row": "",
    "no rows": "age,outcome\n",
}


@pytest.mark.parametrize("message", PROBLEMS)
def test_ambiguous_tables_name_the_cause(message):
    with pytest.raises(InputError, match=message):
        read(PROBLEMS[message])


def test_single_letters_and_signed_numbers_are_classes_of_their_own():
    assert read(CLEAN.replace("yes", "a").replace(",no", ",A")).classes == ["A", "NA", "a"]
    assert read(CLEAN.replace("yes", "10").replace(",no", ",-1").replace("NA", "2.0")).classes == ["-1", "2", "10"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["1", "01", "+1", "1e0", "0.50", ".5"], ["1", "0.5"]),
        (["Spam", "SPAM", "spam", "spam", "ham"], ["ham", "spam"]),
        (["Bb", "BB", "bb"], ["BB", "Bb", "bb"]),
        (["AaBb", "AABb", "aabb"], ["AABb", "AaBb", "aabb"]),
    ],
)
def test_spellings_of_labels_are_announced(labels, classes, caplog):
    data = read("\n".join(["x,outcome", *(f"{i / 7},{label}" for i, label in enumerate(labels * 8))]))
    assert data.classes == classes and repr(labels[1]) in caplog.text


@pytest.mark.parametrize(
    ("separator", "cells", "other", "expected"),
    [
        (";", ["950", "1.250"], "0,5", [950, 1250]),
        (";", ["950,5", "1.250,5"], "1", [950.5, 1250.5]),
        (";", ["0.950", "1.250"], "1", [0.95, 1.25]),
        (",", ["950", '"1,250"'], "0.5", [950, 1250]),
        (",", ["$950.00", '"$1,250.50"'], "1", [950, 1250.5]),
        ("\t", ["1.125", "2.250"], "1", [1.125, 2.25]),
        (";", ["950", "1.250"], "0.5", None),
        (";", ["1.125", "2.250"], "1", None),
        (";", ["950"] * 120 + ["1,250"], "1", None),
        ("\t", ["950", "1.250"], "1", None),
    ],
)
def test_thousands_separators_are_read_rightly_or_refused(separator, cells, other, expected):
    rows = [separator.join([cell, other, "ab"[i % 2], str(i % 7)]) for i, cell in enumerate(cells * 10)]
    text = "\n".join([separator.join(["amount", "other", "outcome", "day"]), *rows])
    if expected is None:
        with pytest.raises(InputError, match="thousands separator"):
            read(text)
        told = read(text, decimal="." if "," in cells[-1] else ",", drop=["other"])
        assert max(split.x[:][:, 0].max() for split in (told.train, told.validation, told.test)) in (1250, 2250)
    else:
        assert np.unique(read(text).train.x[:][:, 0]) == pytest.approx(expected)


def test_a_table_too_large_for_memory_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 1 if name == "SC_PAGE_SIZE" else 6 * len(CLEAN))
    with pytest.raises(InputError, match="GB of memory"):
        read(CLEAN)


def test_parquet_and_excel_equal_csv():
    clean = read(CLEAN)
    pd.read_csv("table.csv", keep_default_na=False).astype({"Outcome": "category"}).to_parquet("table.parquet")
    with pd.ExcelWriter("table.xlsx") as book:
        pd.DataFrame({"About": ["This export"]}).to_excel(book, sheet_name="cover")
        pd.read_parquet("table.parquet").to_excel(book, sheet_name="rows", startrow=2, startcol=1)
    for data in (load_data(f"table.{suffix}", label="Outcome") for suffix in ("parquet", "xlsx")):
        assert np.array_equal(data.test.x[:], clean.test.x[:]) and np.array_equal(data.test.y, clean.test.y)


@pytest.fixture
def wine():
    frame = load_wine(as_frame=True).frame[["alcohol", "proline", "hue", "flavanoids", "target"]]
    frame.assign(target=np.where(frame.target == 1, "second", "other"), note="text").to_csv("wine.csv", index=False)
    return ["--data", "wine.csv", "--label", "target", "--drop", "note"]


@pytest.mark.parametrize("norm", ["inf", "2"])
def test_a_table_end_to_end_with_radii_and_bounds_by_column(wine, norm, monkeypatch):
    moves, lowest, loss = [], [], PGD.loss

    def watched(self, step):
        point = step.run(self.attacks()[0])
        moves.append((point - step.x).abs().amax(0).numpy())
        lowest.append(float(step.threat.project(step.x, step.x - 9)[:, 3].min()))
        return loss(self, step)

    monkeypatch.setattr(PGD, "loss", watched)
    threat = [
        "--eps",
        "Alcohol=0.2,proline=0.25std,flavanoids=0.5,*=0",
        "--bounds",
        "flavanoids=0.3:5.1",
        "--norm",
        norm,
    ]
    result = cli_json("fit", *wine, *threat, "--set", "one_logit=true", "--epochs", 8, "--out", "run")
    eps = RunFolder.open("run").metadata().eps
    assert eps == pytest.approx([0.2, 78, 0, 0.5], rel=0.1) and result["pgd"] > 0.7
    assert np.max(moves, axis=0)[2] == 0 and (np.max(moves, axis=0) <= np.array(eps) * 1.001).all()
    assert 0.2999 < min(lowest) < 0.5 and load("run").predict(np.ones((3, 4), np.float32)).shape == (3, 1)
    strong = cli_json("evaluate", "run")
    assert (
        strong["threat"]["eps"] == pytest.approx(eps) and strong["robust"] <= result["pgd"] and not strong["warnings"]
    )
    pd.read_csv("wine.csv").iloc[:, ::-1].query("target == 'second'").to_csv("reordered.csv", index=False)
    assert cli_json("evaluate", "run", "--data", "reordered.csv", "--attacks", "fgsm")["clean"] > 0.8


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--eps", "hue=0.1"], "no value for alcohol, proline, flavanoids"),
        (["--eps", "heu=0.1,*=0"], "Did you mean 'hue'"),
        (["--bounds", "hue=1:2"], "outside clip_values"),
        (["--bounds", "hue=2:1"], "LOW below HIGH"),
        (["--model", "cnn"], "is for images"),
        (["--drop", "heu"], "Did you mean 'hue'"),
        (["--label", "alcohol", "--drop", "note,target"], "too many for classes"),
    ],
)
def test_table_mistakes(wine, extra, message):
    assert message in refusal("fit", *wine, *extra)


RECIPE = 'method = "pgd"\nbatch_size = 32\neps = "8/255"\n'


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + RECIPE.replace("\n", "\r\n"),
        "# Title\n\n" + RECIPE.replace("batch_size", "  Batch-Size").replace("eps", "EPS"),
    ],
)
def test_recipe_variants(text):
    Path("recipe.toml").write_bytes(text.encode())
    assert read_recipe("recipe.toml") == {"method": "pgd", "batch_size": 32, "eps": "8/255"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE.replace('"8/255"', "8/255").encode(), "in 'eps = 8/255'"),
        (RECIPE.replace('"pgd"', "“pgd”").encode(), "straight quotes"),
        (RECIPE.encode("utf-16"), "not UTF-8"),
        (b"epoch = 3\nlr = -1", "Did you mean 'epochs'"),
        (b"epochs = 3\nEpochs = 4", "sets epochs twice"),
        (b"", "holds no settings"),
        (b"format = 99", "newer art-flat"),
    ],
)
def test_recipe_mistakes(text, message):
    Path("recipe.toml").write_bytes(text)
    assert message in refusal("fit", "--recipe", "recipe.toml")
