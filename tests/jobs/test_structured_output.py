"""Outputs and inputs of the type `json` in files."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowcall
from rowcall import ModelError, Signature, TensorSpec
from rowcall.data.output import writer
from rowcall.data.output.nested import as_declared, declared_type
from rowcall.tensors.spec import json_spec

BOXES = [[], [], [{"label": '=é"', "score": 1}], None, [{"score": 0.5, "at": [1, 2]}, {}]]


def giving(values):
    def look_up(n):
        return [values[each] for each in n]

    return rowcall.load(
        look_up, signature=Signature([TensorSpec("n", "int64", (None,))], [json_spec("y", [])])
    )


def written(values, path, rows=None, **options):
    table = pa.Table.from_batches([pa.record_batch({"n": [n]}) for n in rows or range(len(values))])
    rowcall.predict(giving(values), table, to=path, **options)
    return path


@pytest.mark.parametrize(("suffix", "read"), [("parquet", pq.read_table), ("arrow", pd.read_feather)])
def test_a_nested_column_holds_fields_that_only_later_rows_show(suffix, read, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_GATHER_BATCHES", 1)
    column = pa.table(read(written(BOXES, tmp_path / f"out.{suffix}")))["y"]
    blank = dict.fromkeys(["label", "score", "at"])
    assert column.to_pylist() == [row and [blank | box for box in row] for row in BOXES]
    assert [path.name for path in tmp_path.iterdir()] == [f"out.{suffix}"]


def test_text_files_hold_the_values_as_they_are(tmp_path):
    rows = [*range(len(BOXES)), 99]
    lines = written(BOXES, tmp_path / "out.jsonl", rows, on_error="keep").read_text().splitlines()
    assert [json.loads(line)["y"] for line in lines] == [*BOXES, None]
    cells = pd.read_csv(written(BOXES, tmp_path / "out.csv", rows, on_error="keep"), keep_default_na=False)
    assert [cell and json.loads(cell) for cell in cells["y"]] == [*BOXES, ""]


@pytest.mark.parametrize(
    "values",
    [
        [[1], ["a"]],
        [True, 1.5],
        [[2**60], [0.5]],
        [[2**60], [2**63]],
        [{}, {}],
        [{"a": 1}, [1]],
        [{str(n): n for n in range(300)}],
    ],
)
def test_values_of_no_one_type_stay_json_text(values, tmp_path, caplog):
    column = pq.read_table(written(values, tmp_path / "out.parquet"))["y"]
    assert repr(list(map(json.loads, column.to_pylist()))) == repr(values)
    assert "'y' holds JSON text" in caplog.text


def test_the_parts_of_a_job_never_drop_a_field():
    spec = json_spec("y", [[], [{"a": 0.5}]])
    assert as_declared(spec, [[], [{"a": 1}]]).type == pa.list_(pa.struct([("a", pa.float64())]))
    with pytest.raises(ModelError, match="every field"):
        as_declared(spec, [[{"a": 0.5, "b": 1}]])
    assert declared_type(json_spec("y", [[]])) is None


def test_an_input_takes_a_nested_column_or_json_text(tmp_path):
    orders = [{"items": [1, 2]}, {"items": []}]
    model = rowcall.load(lambda order: [len(each["items"]) for each in order], example={"order": orders})
    pd.DataFrame({"order": [*map(json.dumps, orders), "{broken"]}).to_csv(tmp_path / "in.csv", index=False)
    for data, expected in (
        (pa.table({"any": orders, "id": [1, 2]}), [2, 0]),
        (tmp_path / "in.csv", [2, 0, None]),
    ):
        rowcall.predict(model, data, to=tmp_path / "out.parquet", on_error="keep")
        assert pq.read_table(tmp_path / "out.parquet")["output"].to_pylist() == expected


def test_a_frame_gets_a_nested_column():
    values = [[], [{"a": 1}]]
    assert rowcall.predict(giving(values), pa.table({"n": [0, 1]}))["y"].to_pylist() == values
    assert list(map(list, rowcall.predict(giving(values), pd.DataFrame({"n": [0, 1]}))["y"])) == values


def test_compare_allows_for_rounding_and_evaluate_says_what_it_needs():
    ours = [[{"s": 0.5}], [{"s": 0.5}], [{"s": 0.5}], []]
    theirs = [[{"s": 0.500001}], [{"s": 0.6}], [{"s": 0.5, "t": 1}], []]
    table = pa.table({"n": range(4), "truth": list("abab")})
    assert rowcall.compare(giving(ours), giving(theirs), table).disagreements == 2
    with pytest.raises(rowcall.InvalidInput, match="no built-in metric judges JSON"):
        rowcall.evaluate(giving(ours), table, label="truth")
