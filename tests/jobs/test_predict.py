import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowcall
from rowcall.data.batch import Batch
from rowcall.data.columns.mapping import ColumnMap
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import BadData
from rowcall.jobs.scorer import Scorer
from tests import graphs
from tests.jobs.harness import model_of, readers, total


@pytest.fixture
def predicted(tmp_path):
    def run(model, data, **options):
        rowcall.predict(model, data, to=tmp_path / "out.parquet", **options)
        return pq.read_table(tmp_path / "out.parquet").to_pydict()

    return run


def test_rows_keep_their_order_across_files_and_row_groups(digits, tmp_path, predicted):
    order = np.random.default_rng(0).integers(0, 450, 30_000)
    (tmp_path / "data").mkdir()
    for part, ids in enumerate(np.array_split(np.arange(len(order)), 12)):
        table = pa.table({"id": ids + 2**53, "X": list(digits.rows[order[ids]])})
        pq.write_table(table, tmp_path / "data" / f"part-{part}.parquet", row_group_size=700)
    seen = []
    result = predicted(digits.path, tmp_path / "data", progress=lambda *step: seen.append(step))
    assert list(result) == ["id", "output_label", "output_probability"]
    assert result["id"] == list(range(2**53, 2**53 + len(order)))
    assert result["output_label"] == digits.predicted[order].tolist()
    np.testing.assert_allclose(result["output_probability"], digits.probabilities[order], atol=1e-5)
    assert (np.diff(seen, axis=0) > 0).all()
    assert seen[-1] == (len(order), 1)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.csv.gz", pd.read_csv),
        ("out.jsonl", lambda path: pd.read_json(path, lines=True)),
        ("out.arrow", pd.read_feather),
    ],
)
def test_every_output_format(digits, tmp_path, name, read):
    written = rowcall.predict(digits.path, digits.csv, to=tmp_path / name, label="label")
    frame = read(tmp_path / name)
    assert written == (450, 0)
    assert frame["output_label"].tolist() == digits.predicted.tolist()
    assert frame["label"].astype(int).tolist() == digits.labels.tolist()


def test_top_k_names_the_best_classes(digits, predicted):
    result = predicted(digits.path, digits.rows, top_k=3, classes=list("abcdefghij"))
    best = np.argsort(-digits.probabilities, kind="stable")[:, :3]
    assert list(result) == ["output_label", "top_class", "top_score"]
    assert result["top_class"] == np.array(list("abcdefghij"))[best].tolist()
    np.testing.assert_allclose(result["top_score"], -np.sort(-digits.probabilities)[:, :3], atol=1e-5)
    assert len(predicted(digits.path, digits.rows[:1], top_k=50)["top_class"][0]) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k=: expected a whole number"),
        ({"top_k": 1, "output": "output_label"}, "a score for each class"),
        ({"top_k": 1, "classes": "a,b"}, "scores 10 classes, but 2 are named"),
        ({"output": "output_label"}, "outputs="),
        ({"on_error": "skip"}, "on_error="),
    ],
)
def test_wrong_options(digits, predicted, options, message):
    with pytest.raises(rowcall.InvalidInput, match=message):
        predicted(digits.path, digits.rows, **options)


def test_the_first_bad_row_stops_the_job_and_the_old_output_stays(tmp_path):
    lines = ["a,b", *(f"{n},1" for n in range(3000))]
    lines[2000], lines[2001] = "-1,1", "n/a,1"
    data, out = tmp_path / "in.csv", tmp_path / "out.csv"
    data.write_text("\n".join(lines))
    out.write_text("old")
    with pytest.raises(rowcall.ModelError, match=r"in.csv, row 2001: .*poisoned.*on_error='keep'") as caught:
        rowcall.predict(model_of(total), data, to=out)
    assert isinstance(caught.value.__cause__, ValueError)
    data.write_text("\n".join(lines).replace("-1,", "1,"))
    with pytest.raises(BadData, match=r"in.csv, row 2002, column 'a': .*'n/a'"):
        rowcall.predict(model_of(total), data, to=out)
    assert out.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [data, out]
    assert not readers()


def test_keep_writes_bad_rows_with_their_errors(tmp_path):
    data, out = tmp_path / "in.csv", tmp_path / "out.parquet"
    data.write_text("id,a,b\n007,1,2\nNA,-1,2\nx,,2\ny,3,4\n")
    assert rowcall.predict(model_of(total), data, to=out, on_error="keep") == (4, 2)
    result = pq.read_table(out).to_pydict()
    assert (result["id"], result["y"]) == (["007", "NA", "x", "y"], [3, None, None, 7])
    assert [error and error.split("in.csv, ")[1] for error in result["error"]] == [
        None,
        "row 3: the model raised ValueError: a poisoned row",
        "row 4, column 'a': expected a value, got none",
        None,
    ]


@given(
    st.lists(st.lists(st.none() | st.lists(st.integers(-1, 9), min_size=1, max_size=3), max_size=20)),
    st.sampled_from(["auto", "independent", "coupled"]),
)
def test_any_batches_give_each_row_its_own_answer_or_error(batches, independence):
    schema = pa.schema({"x": pa.list_(pa.int64())})
    with JobEngine(model_of(total, (None, None), independence=independence)) as engine:
        scorer, got = Scorer(engine, "keep"), []
        columns = ColumnMap(schema, scorer.signature)
        for scored in scorer.score((Batch(pa.record_batch([b], schema)) for b in batches), columns.feed):
            found = [(r, y) for a in scored.groups for r, y in zip(a.rows, a.outputs["y"], strict=True)]
            got += [y for _, y in sorted([*found, *((row, None) for row in scored.errors)])]
    assert got == [None if row is None or -1 in row else sum(row) for batch in batches for row in batch]


@pytest.mark.parametrize("independence", ["auto", "coupled"])
def test_a_coupled_model_gets_one_row_at_a_time(predicted, caplog, independence):
    rows = np.random.default_rng(0).normal(size=(300, 2))
    model = model_of(lambda x: x.sum(axis=1) + x.max(), independence=independence)
    assert predicted(model, rows)["y"] == (rows.sum(axis=1) + rows.max(axis=1)).tolist()
    assert caplog.text.count("independence=") == (independence == "auto")


def test_a_tensor_without_a_row_axis_is_the_rows_own(tmp_path, predicted):
    model = """g (float[N,2] x, float k) => (float[N,2] y, float sum) {
        y = Mul(x, k)
        sum = ReduceSum<keepdims=0>(y)
    }"""
    result = predicted(graphs.save(tmp_path, model), {"x": [[1, 2], [3, 4]], "k": [10, 100]})
    assert result == {"y": [[10, 20], [300, 400]], "sum": [30, 700]}


def test_a_free_axis_that_is_not_the_rows(tmp_path, predicted):
    model = """g (float[N,3] x) => (float[M] y) <float zero = {0}, int64[1] flat = {-1}> {
        values = Reshape(x, flat)
        positive = Greater(values, zero)
        y = Compress(values, positive)
    }"""
    result = predicted(graphs.save(tmp_path, model), {"x": [[1, 0, 2], [0, 0, 0], [0, 5, 0]]})
    assert result == {"y": [[1, 2], [], [5]]}


def test_wide_outputs_come_in_small_batches(tmp_path):
    seen = [0]
    model = model_of(lambda x: np.repeat(x[:, :1], 20_000, 1), gives=(None, 20_000))
    rows = np.arange(1200.0).reshape(600, 2)
    rowcall.predict(model, rows, to=tmp_path / "out.arrow", progress=lambda rows, _: seen.append(rows))
    assert seen[-1] == 600
    assert np.diff(seen).max() * 20_000 * 8 < 16 << 20


def test_no_rows_give_an_empty_file_with_every_column(digits, predicted):
    assert predicted(digits.path, digits.rows[:0]) == {"output_label": [], "output_probability": []}


def test_token_rows_of_many_lengths_match_the_runtime(minilm, predicted):
    path, random = minilm("onnx/model_quantized.onnx"), np.random.default_rng(0)
    ids = [random.integers(1000, 30_000, length) for length in (5, 9, 5, 7, 9, 5)]
    rows = [{"input_ids": r, "attention_mask": np.ones_like(r), "token_type_ids": 0 * r} for r in ids]
    result = predicted(path, pa.Table.from_pylist(rows))["last_hidden_state"]
    for row, got in zip(rows, result, strict=True):
        alone = graphs.reference(path, {name: values[None] for name, values in row.items()})
        np.testing.assert_allclose(got, alone["last_hidden_state"][0], atol=1e-4)


def test_a_named_index_passes_through_and_is_no_feature(predicted, tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}, pd.Index([10, 20, 7], name="id"))
    frame.to_parquet(tmp_path / "in.parquet")
    for data in (frame, tmp_path / "in.parquet"):
        assert predicted(model_of(total), data) == {"id": [10, 20, 7], "y": [5, 7, 9]}


def test_a_frame_with_mixed_objects_bins_and_a_nameless_index(predicted, caplog):
    frame = pd.DataFrame({"a": [1, 2, 3], "b": 1, "c": ["x", 1, "y"]}, ["u", "v", "w"])
    frame["bin"] = pd.cut([1, 2, 9], [0, 5, 10])
    found = predicted(model_of(total), frame)
    assert (found["c"], found["y"]) == (["x", "1", "y"], [2, 3, 4])
    assert found["bin"] == ["(0, 5]", "(0, 5]", "(5, 10]"]
    assert found["__index_level_0__"] == ["u", "v", "w"]
    assert frame["c"].tolist() == ["x", 1, "y"]
    assert predicted(model_of(total), frame, keep="") == {"y": [2, 3, 4]}


@pytest.mark.parametrize(
    ("keys", "last"),
    [
        ([1.5, True], "true"),
        ([datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 12)], "2020-01-01 12:00:00"),
        ([pd.Timedelta(0), pd.Timedelta(1)], "0 days 00:00:00.000000001"),
        ([datetime.time(1), datetime.time(2, tzinfo=datetime.UTC)], "02:00:00+00:00"),
    ],
)
def test_objects_that_arrow_would_change_are_text_in_any_container(predicted, keys, last):
    numbers, series = {"a": [1, 2], "b": [3, 4]}, pd.Series(keys, dtype=object, name="key")
    index = pd.Index(series, dtype=object)
    frames = [pd.DataFrame(numbers, index), pd.DataFrame(numbers | {"key": series})]
    frames.append(frames[1].to_records(index=False))
    for data in (numbers | {"key": series}, numbers | {"key": series.to_numpy()}, *frames):
        assert predicted(model_of(total), data, inputs="a,b")["key"][1].lower() == last


def test_pandas_missing_values_do_not_make_a_column_mixed(predicted):
    noon = pd.Timestamp("2020-01-01 12:00")
    gaps = {"text": ["x", np.nan], "flag": [True, pd.NA], "time": [noon, pd.NaT]}
    found = predicted(model_of(total), {"a": [1, 2], "b": [3, 4], **gaps}, inputs="a,b")
    assert [found[name] for name in gaps] == [["x", None], [True, None], [noon, None]]
    nested = {"tags": [["x", np.nan], ["y"]], "owner": [{"name": "x"}, {"name": np.nan}]}
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4], **nested})
    for data in (frame, dict(frame.items())):
        found = predicted(model_of(total), data)
        assert [found[name] for name in nested] == [[["x", None], ["y"]], [{"name": "x"}, {"name": None}]]


def test_a_function_gets_the_levels_of_its_examples_columns():
    frame = pd.DataFrame({("a", "x"): [1.0, 2.0], ("a", "y"): [3.0, 4.0]})
    model = rowcall.load(lambda rows: rows["a"].sum(axis=1).to_numpy(), example=frame)
    with rowcall.Engine(model) as engine:
        (sums,) = engine.predict({str(label): column for label, column in frame.items()}).values()
    assert sums.tolist() == [4, 6]


def test_a_numeric_folder_column_counts_but_has_no_place_in_the_order(predicted, tmp_path):
    data = tmp_path / "data"
    pd.DataFrame({"id": [7, 8], "a": [1, 2], "b": [3, 4]}).to_parquet(data, partition_cols=["a"])
    with pytest.raises(rowcall.InvalidInput, match="3 numeric columns"):
        predicted(model_of(total), data)
    with pytest.raises(rowcall.InvalidInput, match="do not say where 'a' stands"):
        predicted(model_of(total), data, label="id")
    assert predicted(model_of(total), data, inputs="a,b")["y"] == [4, 6]


def test_top_k_does_not_rank_nan_or_swap_classes(predicted):
    model, rows = (
        model_of(lambda x: x * 1, gives=(None, 2), classes=["f", "m"]),
        np.array([[np.nan] * 2, [1, 2]]),
    )
    with pytest.raises(BadData, match="row 1: expected scores to rank, got NaN"):
        predicted(model, rows, top_k=1)
    found = predicted(model, rows, top_k=1, on_error="keep")
    assert (found["top_class"], [bool(e) for e in found["error"]]) == ([None, ["m"]], [True, False])
    with pytest.raises(rowcall.InvalidInput, match="another order"):
        predicted(model, rows, top_k=1, classes="m,f")


def test_top_k_refuses_scores_that_contradict_the_label_unless_they_are_probabilities(predicted):
    rows = np.array([[0.2, 0.8], [0.6, 0.4]])

    def top(scores):
        model = rowcall.load(lambda x: {"label": x.argmax(axis=1), "scores": scores(x)}, example=rows)
        return predicted(model, rows, top_k=1)["top_class"]

    assert (top(np.log), top(lambda x: 1 - x)) == ([[1], [0]], [[0], [1]])
    with pytest.raises(rowcall.InvalidInput, match="contradict the model's own 'label'"):
        top(np.negative)
