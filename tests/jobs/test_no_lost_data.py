"""One row out for each row in, from one version of the input, and nothing that is read is replaced."""

import datetime
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import rowcall
from rowcall.data.dataset import DataSet
from rowcall.errors import BadData, InvalidInput
from tests.jobs.harness import command, model_of, total


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("a,b\n1,2\n")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_row_without_values_keeps_its_place(end):
    Path("in.csv").write_bytes(end.join(["a,b,t", "1,2,3", ",,", "", "3,4,7", ",,", ""]).encode())
    model = model_of(lambda x: np.nansum(x, axis=1))
    assert rowcall.predict(model, "in.csv", label="t")["y"].to_pylist() == [3, None, 7, None]
    assert rowcall.predict(model, "in.csv", label="t", missing_as_nan=True)["y"].to_pylist() == [3, 0, 7, 0]
    assert rowcall.predict(model, "in.csv", label="t", to="out.csv") == (4, 0)
    report = rowcall.evaluate(model, "in.csv", label="t", task="regression")
    assert (report.rows, report.skipped, report["rmse"]) == (2, 0, 0)
    comparison = rowcall.compare(model, model, "in.csv", inputs="a,b")
    assert (comparison.rows, comparison.agreement) == (2, 1)


def test_an_empty_line_is_a_missing_value_in_a_file_of_one_column():
    Path("in.csv").write_text("x\n1\n\n3\n")
    assert rowcall.predict(model_of(np.negative, takes=(None,)), "in.csv")["y"].to_pylist() == [-1, None, -3]


@pytest.mark.parametrize("text", ["a,b\n1,2\n3,4\n", "", '"'])
def test_a_file_that_changes_under_a_job(text):
    data = DataSet("in.csv")
    Path("in.csv").write_text(text)
    with pytest.raises(BadData, match="changed while the job ran"):
        list(data.batches())


def test_a_column_that_only_a_later_file_has():
    Path("more.csv").write_text("a,b,who\n3,4,ann\n")
    for keep in (None, "*"):
        with pytest.raises(BadData, match=r"more\.csv: the output would lose 'who'"):
            rowcall.predict(model_of(total), ["in.csv", "more.csv"], keep=keep)
    assert rowcall.predict(model_of(total), ["in.csv", "more.csv"], keep="a")["y"].to_pylist() == [3, 7]


def test_a_folder_name_that_only_a_later_file_has():
    Path("shop=7").mkdir()
    Path("shop=7/more.csv").write_text("a,b\n3,4\n")
    with pytest.raises(BadData, match="the output would lose 'shop'"):
        rowcall.predict(model_of(total), ".")


NOON = datetime.datetime(2024, 2, 29, 12)


@pytest.mark.parametrize(
    "values",
    [
        [NOON.date(), NOON],
        [NOON, 5],
        [NOON, NOON.replace(tzinfo=datetime.UTC)],
        [NOON, pd.Timestamp(NOON) + pd.Timedelta(1, "ns")],
        [1.5, True],
    ],
)
def test_python_objects_of_several_types_pass_through_as_text(values):
    columns = {"a": [1, 2], "b": [3, 4], "k": values}
    frame = pd.DataFrame(columns | {"k": pd.Series(values, dtype=object)})
    objects = pl.DataFrame(columns | {"k": pl.Series(values, dtype=pl.Object)})
    for data in (columns, frame, [{"a": 1, "b": 2, "k": value} for value in values], objects, objects.lazy()):
        rowcall.predict(model_of(total), data, inputs="a,b", to="out.csv")
        assert pd.read_csv("out.csv")["k"].str.lower().tolist() == [str(value).lower() for value in values]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_the_fields_of_an_npy_file_keep_names_beyond_latin_1():
    np.save("in.npy", np.zeros(2, [("温度", "f4"), ("é", "f4")]))
    assert DataSet("in.npy").schema.names == ["温度", "é"]


def test_a_label_is_not_written_beside_nan_scores():
    model = rowcall.load(lambda x: {"label": x.argmax(axis=1), "scores": x * 1}, example=np.eye(2))
    rows = np.array([[0, 1], [np.nan, np.nan]])
    with pytest.raises(BadData, match=r"row 2: .*NaN"):
        rowcall.predict(model, rows)
    assert rowcall.predict(model, rows, on_error="keep")["label"].to_pylist() == [1, None]


def test_an_option_must_apply_to_some_of_the_data():
    model, rows = model_of(total), {"a": [1.0], "b": [2.0], "t": [3.0]}
    with pytest.raises(InvalidInput, match="sheet= does not apply to CSV"):
        rowcall.predict(model, "in.csv", sheet="2024")
    with pytest.raises(InvalidInput, match="delimiter= does not apply to data in Python"):
        rowcall.evaluate(model, [rows, rows], label="t", delimiter=";")
    Path("in.csv").write_text("a;b;t\n1;2;3\n")
    assert rowcall.evaluate(model, [rows, "in.csv"], label="t", delimiter=";", task="regression").rows == 2


def test_a_zip_file_of_one_table():
    with zipfile.ZipFile("in.csv.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in.csv", "a,b\n1,2\n".encode("utf-16"))
        archive.writestr("__MACOSX/._in.csv", "")
    assert rowcall.predict(model_of(total), "in.csv.zip", encoding="utf-16")["y"].to_pylist() == [3]
    with zipfile.ZipFile("in.csv.zip", "a") as archive:
        archive.write("in.csv", "more.csv")
    with pytest.raises(BadData, match="one file in the archive, got 2"):
        DataSet("in.csv.zip")


def test_an_xz_file():
    Path("in.csv.xz").write_bytes(packed := lzma.compress(b"a,b\n1,2\n"))
    assert rowcall.predict(model_of(total), "in.csv.xz")["y"].to_pylist() == [3]
    for damaged in (packed[:-20], packed[::-1]):
        Path("in.csv.xz").write_bytes(damaged)
        with pytest.raises(BadData, match="cannot be read as"):
            rowcall.predict(model_of(total), "in.csv.xz")


def test_a_duration_keeps_its_unit_as_text():
    spans = [datetime.timedelta(hours=2), datetime.timedelta(seconds=-1.5)]
    rowcall.predict(model_of(total), {"x": np.eye(2), "took": spans}, to="out.jsonl")
    assert [line.split('"')[3] for line in Path("out.jsonl").read_text().split()] == ["PT7200S", "-PT1.5S"]


def test_the_output_replaces_neither_the_model_nor_its_example():
    Path("m.json").write_text("{}")
    with pytest.raises(InvalidInput, match=r"would replace m\.json"):
        rowcall.predict("m.json", "in.csv", to="./m.json")
    refusal = command("predict", "m.json", "other.csv", "--example", "in.csv", "-o", "in.csv", status=2)
    assert "would replace in.csv" in refusal.stderr
