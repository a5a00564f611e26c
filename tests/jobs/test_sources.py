"""Data that is handed over in Python, and the frames that come back."""

import datetime
import os
import sqlite3
import tempfile

import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import rowcall
from rowcall.errors import BadData, InvalidInput
from tests.jobs.harness import model_of, total

COUNT = 12_000  # more than the rows that give an iterator's types
N = np.arange(COUNT)
TABLE = pa.table({"id": [f"{n:05}" for n in N], "a": N / 4, "b": N % 7, "truth": N / 4 + N % 7 + 1})
SUMS = (N / 4 + N % 7).tolist()


class OnlyAStream:
    def __init__(self):
        self.__arrow_c_stream__ = TABLE.to_reader(5000).__arrow_c_stream__


def parquet(folder):
    pq.write_table(TABLE, folder / "rows.parquet", row_group_size=5000)
    return folder / "rows.parquet"


SOURCES = {
    "reader": lambda folder: TABLE.to_reader(5000),
    "stream": lambda folder: OnlyAStream(),
    "lazy": lambda folder: pl.scan_parquet(parquet(folder)),
    "dataset": lambda folder: ds.dataset(parquet(folder)),
    "scanner": lambda folder: ds.dataset(TABLE).scanner(),
    "hub": lambda folder: datasets.Dataset(TABLE),
    "hub, iterable": lambda folder: datasets.Dataset(TABLE).to_iterable_dataset(),
    "query": lambda folder: duckdb.connect().sql(f"select * from '{parquet(folder)}'"),
    "batches": lambda folder: iter(TABLE.to_batches(5000)),
    "frames": lambda folder: (batch.to_pandas() for batch in TABLE.to_batches(5000)),
    "records": lambda folder: iter(TABLE.to_pylist()),
    "list of records": lambda folder: TABLE.to_pylist(),
}


@pytest.fixture(scope="module")
def model():
    return model_of(total, independence="independent")


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_rows(kind, model, tmp_path):
    result = rowcall.predict(model, SOURCES[kind](tmp_path), label="truth")
    assert type(result) is (pl.DataFrame if kind == "lazy" else pa.Table)
    assert pa.table(result).to_pydict() == TABLE.select(["id", "truth"]).to_pydict() | {"y": SUMS}
    report = rowcall.evaluate(model, SOURCES[kind](tmp_path), label="truth", metrics=["mae"])
    assert (report.rows, report["mae"]) == (COUNT, 1)


def test_jobs_of_several_passes_see_all_of_an_iterator(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    short = iter(TABLE[:5000].to_pylist())
    report = rowcall.evaluate(
        model, [TABLE.to_reader(), short], label="truth", metrics=["mae"], uneven="reset"
    )
    assert [part.rows for part in report.datasets.values()] == [COUNT, COUNT]
    assert rowcall.compare(model, model, TABLE.to_reader(), inputs="a,b").rows == COUNT
    assert os.listdir(tmp_path) == []


def test_optimize_judges_all_of_an_iterator(digits):
    chunks = pd.read_csv(digits.csv, chunksize=100)
    report = rowcall.optimize(digits.path, chunks, level="exact", label="label", metrics=["accuracy"])
    assert {each.rows for each in report.metrics.values()} == {450}


def test_an_iterator_is_read_only_a_little_ahead(model):
    given, ahead = [], []

    def batches():
        for _ in range(60):
            given.append(COUNT)
            yield TABLE

    rowcall.evaluate(
        model, batches(), label="truth", progress=lambda rows, _: ahead.append(sum(given) - rows)
    )
    assert len(given) == 60
    assert max(ahead) <= 4 * COUNT


def test_a_connection_serves_two_queries_and_is_free_after_a_failure(model):
    connection = duckdb.connect()
    query = "select range / 2 as a, 1 as b, range / 2 + 1 as truth from range({})".format
    report = rowcall.evaluate(model, [connection.sql(query(9)), connection.sql(query(5))], label="truth")
    assert ([part.rows for part in report.datasets.values()], report["mae"]) == ([9, 5], 0)
    for options in ({"label": "absent"}, {"inputs": "a,c"}):
        with pytest.raises(InvalidInput) as held:  # a notebook keeps the traceback too
            rowcall.predict(model, connection.sql(f"select *, 'x' as c from ({query(3_000_000)})"), **options)
        assert connection.sql("select 1").fetchall() == [(1,)], held


def test_a_cursor_is_read_on_its_own_thread(model):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    query = "with recursive t(a) as (select 1 union all select a + 1 from t limit 30000) select a, 1 b from t"
    result = rowcall.predict(model, map(dict, connection.execute(query)))
    assert result["y"].to_pylist() == list(range(2, 30_002))


def test_what_a_library_has_selected_or_computed_is_what_is_read(model, tmp_path):
    hub = datasets.Dataset(TABLE).select([5, 2, 9])
    doubled = hub.with_transform(lambda rows: {"a": [2 * a for a in rows["a"]], "b": rows["b"]})
    filtered = ds.dataset(parquet(tmp_path)).filter(ds.field("a") < 0.5)
    for data, expected in ((hub, [6.25, 2.5, 4.25]), (doubled, [7.5, 3, 6.5]), (filtered, [0, 1.25])):
        assert rowcall.predict(model, data, inputs="a,b")["y"].to_pylist() == expected
    with pytest.raises(InvalidInput, match="one split, got 'train', 'test'"):
        rowcall.predict(model, datasets.DatasetDict(train=hub, test=hub))


def test_late_records_never_change_a_value_in_silence(model):
    def records(**last):
        return iter([{"a": 1, "b": 2, "code": 7}] * 24_000 + [{"a": 1, "b": 2, "code": 7} | last] * 34_000)

    result = rowcall.predict(model, records(a=0.5, new=1), inputs="a,b", keep="code")
    assert result.to_pylist()[::57_999] == [{"code": 7, "y": 3}, {"code": 7, "y": 2.5}]
    with pytest.raises(BadData, match="would lose 'new'"):
        rowcall.predict(model, records(new=1), inputs="a,b")
    for code in ("007", 7.5):
        with pytest.raises(BadData, match=r"column 'code'.*keep="):
            rowcall.predict(model, records(code=code), inputs="a,b")


def test_odd_records(model):
    def refilled(record):
        for record["x"] in ([1, 2], np.array([3, 4]), np.array([5.0, 6.5])):
            yield record

    assert rowcall.predict(model, refilled({}))["y"].to_pylist() == [3, 7, 11.5]
    buffer = np.zeros((1, 2))
    assert rowcall.predict(model, (np.add(buffer, 1, buffer) for _ in "abc"))["y"].to_pylist() == [2, 4, 6]
    rows = [{"a": 1, "b": 2}, {"a": "heavy", "b": 2}, {"b": 2, "a": 3}, {"b": 2}]
    result = rowcall.predict(model, rows, on_error="keep")
    assert result["y"].to_pylist() == [3, None, 5, None]
    assert "row 2, column 'a': expected a number, got 'heavy'" in result["error"][1].as_py()
    for data, message in ((iter([]), "empty"), (iter([(1, 2)]), "got tuple"), ([rows[0], 3], "got int")):
        with pytest.raises(InvalidInput, match=message):
            rowcall.predict(model, data)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3, name="row"),
        pd.Index([9, 2, 9]),
        pd.Index(["c", "a", "b"]),
        pd.Index([7, 8, 9], name="customer"),
        pd.Index([7, 8, 9], name="kind"),
        pd.date_range("2024-01-01", periods=3, tz="Europe/Paris"),
        pd.MultiIndex.from_tuples([(1, "a"), (1, "b"), (0, "a")], names=["shop", None]),
    ],
)
@pytest.mark.filterwarnings("ignore:The DataFrame has column names of mixed type")
def test_a_pandas_frame_comes_back_with_its_index_and_its_types(index, model, caplog):
    own = {"kind": pd.Categorical(["u", "v", "u"]), 2024: [1, "two", None], "y": [datetime.date.max] * 3}
    frame = pd.DataFrame({"a": [1.0, 2, 3], "b": [4, 5, 6]} | own).set_axis(index)
    before = frame.copy()
    expected = frame.drop(columns=["a", "b"]).assign(predicted_y=[5.0, 7, 9])
    pd.testing.assert_frame_equal(rowcall.predict(model, frame, inputs="a,b"), expected)
    pd.testing.assert_frame_equal(frame, before)
    assert "index" not in caplog.text
    assert rowcall.predict(model, frame[:0], inputs="a,b", keep="").shape == (0, 1)


@pytest.mark.parametrize("form", [lambda frame: frame, pl.DataFrame.lazy])
def test_a_polars_frame_comes_back_with_its_types(form, model):
    own = {"kind": pl.Series(["v", "u"], dtype=pl.Enum(["v", "u"])), "^s.*$": [{"t": "p"}, {"t": "q"}]}
    frame = pl.DataFrame(
        {"a": [1.0, 2], "b": [4, 5], "tag": pl.Series(["m", None], dtype=pl.Categorical)} | own
    )
    result = rowcall.predict(model, form(frame))
    expected = frame.drop("a", "b").with_columns(y=pl.Series([5.0, 7]))
    assert (result.schema, result.rows()) == (expected.schema, expected.rows())


def test_a_real_model_fills_a_frame_around_a_bad_row(digits):
    frame = pd.read_csv(digits.csv).sample(frac=1, random_state=0).astype({"pixel_3": float})
    frame.loc[7, "pixel_3"] = np.nan
    result = rowcall.predict(digits.path, frame, label="label", on_error="keep").sort_index()
    label, scores = result.columns[1:3]
    assert (result[label].dtype, result["error"].notna().sum(), result[label].isna()[7]) == ("Int64", 1, True)
    assert result[label].drop(7).tolist() == np.delete(digits.predicted, 7).tolist()
    np.testing.assert_allclose(
        np.stack(result[scores].drop(7)), np.delete(digits.probabilities, 7, 0), atol=1e-5
    )


def test_a_json_output_is_lists_and_dicts_in_a_frame():
    signature = rowcall.Signature(
        [rowcall.TensorSpec("x", int, (None,))], [rowcall.TensorSpec("y", "json", (None,))]
    )
    model = rowcall.load(lambda x: [[{"n": n} for n in range(count)] for count in x], signature=signature)
    assert rowcall.predict(model, pl.DataFrame({"x": [0, 2]}))["y"].to_list() == [[], [{"n": 0}, {"n": 1}]]


def test_a_series_is_a_frame_and_a_file_gives_a_table(tmp_path):
    double = model_of(lambda x: 2 * x, takes=(None,))
    assert rowcall.predict(double, pd.Series([1, 2], index=["p", "q"]))["y"].to_dict() == {"p": 2, "q": 4}
    assert rowcall.predict(double, pl.Series([1, 2])).rows() == [(2,), (4,)]
    assert rowcall.predict(double, parquet(tmp_path), inputs="b", keep="")["y"].to_pylist() == list(
        2 * (N % 7)
    )


def test_a_join_that_repeats_a_column_is_refused_by_name():
    with pytest.raises(InvalidInput, match="more than one column is called 'id'"):
        rowcall.predict(model_of(total), duckdb.sql("select 1.5 a, 2 b, 'x' id, 'y' id"))


def test_periods_bins_and_sparse_columns_read_as_pandas_shows_them(tmp_path):
    frame = pd.DataFrame({"a": pd.arrays.SparseArray([0.0, 1.0], fill_value=0), "b": [2.0, 3.0]})
    frame = frame.assign(month=pd.PeriodIndex(["2020-01", None], freq="M"), bin=pd.cut([1, 7], [0, 5, 10]))
    for name, read in (("out.csv", pd.read_csv), ("out.jsonl", lambda path: pd.read_json(path, lines=True))):
        rowcall.predict(model_of(total), frame, to=tmp_path / name, inputs="a,b")
        rows = read(tmp_path / name).fillna("").to_numpy().tolist()
        assert rows == [["2020-01", "(0, 5]", 2], ["", "(5, 10]", 4]]
    report = rowcall.evaluate("column://a", frame, label="b", by="month,bin", task="regression")
    assert set(report.groups) == {("2020-01", "(0, 5]"), (None, "(5, 10]")}
