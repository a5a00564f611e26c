import csv
import datetime
import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rowcall.data.batch import Batch
from rowcall.data.dataset import DataSet
from rowcall.data.formats import FORMATS, Format
from rowcall.data.output import writer as writer_module
from rowcall.data.output.writer import OutputWriter
from rowcall.errors import InvalidInput, ModelError
from rowcall.tensors import TensorSpec

IDS = Batch(pa.record_batch({"id": [2**53 + 1, 2, 3]}))
SCORE = [TensorSpec("score", "f4", [None])]
SCORES = [(np.arange(3), {"score": np.array([0.1, 0.2, 0.3], "f4")})]


def write(path, batch=IDS, outputs=SCORE, answers=SCORES, errors=None, inputs=()):
    with OutputWriter(
        path, batch.columns.schema, outputs, inputs=inputs, errors=errors is not None
    ) as writer:
        writer.write(batch, answers, errors)


def load(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    if path.suffix in (".csv", ".tsv"):
        with path.open(newline="") as file:
            return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))
    return (
        pq.read_table(path) if path.suffix == ".parquet" else pa.ipc.open_file(path).read_all()
    ).to_pylist()


OUTPUTS = [
    TensorSpec("id", str, [None]),
    TensorSpec("grid", "f2", [None, 2, 1]),
    TensorSpec("any", "i8", None),
]
ANSWERS = [
    (
        np.array([2]),
        {"id": np.array(["c"], object), "grid": np.array([[[3], [4]]], "f2"), "any": np.array([[7]])},
    ),
    (
        np.array([0]),
        {"id": np.array(["a"], object), "grid": np.array([[[1], [0.5]]], "f2"), "any": np.array([[5, 6]])},
    ),
]


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_groups_return_to_their_order_with_nulls_for_bad_rows(tmp_path, suffix):
    write(tmp_path / f"out.{suffix}", IDS, OUTPUTS, ANSWERS, {1: "bad"})
    assert load(tmp_path / f"out.{suffix}") == [
        {"id": 2**53 + 1, "predicted_id": "a", "grid": [[1], [0.5]], "any": [5, 6], "error": None},
        {"id": 2, "predicted_id": None, "grid": None, "any": None, "error": "bad"},
        {"id": 3, "predicted_id": "c", "grid": [[3], [4]], "any": [7], "error": None},
    ]


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_csv_gives_each_value_of_a_fixed_output_a_column(tmp_path, suffix):
    write(tmp_path / f"out.{suffix}", IDS, OUTPUTS, ANSWERS, {1: "bad"})
    rows = load(tmp_path / f"out.{suffix}")
    assert list(rows[0]) == ["id", "predicted_id", "grid_0", "grid_1", "any", "error"]
    assert [list(row.values()) for row in rows] == [
        ["9007199254740993", "a", "1", "0.5", "[5,6]", ""],
        ["2", "", "", "", "", "bad"],
        ["3", "c", "3", "4", "[7]", ""],
    ]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    risky, safe = (
        ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1"],
        ["-5", "+1.5e3", "-0,5", "-", "007", 'a,"b"\n'],
    )
    write(tmp_path / "out.csv", Batch(pa.record_batch({"=name": risky + safe})), answers=[])
    assert [row["'=name"] for row in load(tmp_path / "out.csv")] == ["'" + text for text in risky] + safe


def test_json_lines_spell_every_type(tmp_path):
    columns = {
        "text": ['é"\\\n\0', None],
        "float": pa.array([0.1, -np.inf], pa.float32()),
        "day": [datetime.date(2024, 1, 2), None],
        "nested": [{"k": [True, None]}, None],
        "raw": [b"\xff", None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    write(tmp_path / "out.jsonl", Batch(pa.record_batch(columns)), answers=[])
    assert [list(row.values()) for row in load(tmp_path / "out.jsonl")] == [
        ['é"\\\n\0', 0.1, "2024-01-02", {"k": [True, None]}, "/w==", "a", [{"key": "k", "value": 1}], None],
        [None, -np.inf, None, None, None, "b", [], None],
    ]


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows", "jsonl", "csv", "csv.gz", "jsonl.zst"])
def test_rows_are_written_as_they_come_and_appear_at_the_end(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(writer_module, "_GATHER_BYTES", 1)
    path = tmp_path / f"out.{suffix}"
    with OutputWriter(path.as_uri(), IDS.columns.schema, SCORE, inputs=[]) as writer:
        held = []
        for _ in range(200):
            writer.write(IDS, [(np.array([2, 1, 0]), SCORES[0][1])])
            held.append(pa.total_allocated_bytes())
        assert held[-1] <= held[0]
        assert not path.exists()
    assert list(tmp_path.iterdir()) == [path]
    scores = [
        float(score) for batch in DataSet(path).batches() for score in batch.columns["score"].to_pylist()
    ]
    assert scores == pytest.approx([0.3, 0.2, 0.1] * 200)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_extension_types_as_text(tmp_path, suffix):
    columns = {
        "id": pa.array([uuid.UUID(int=1).bytes], pa.uuid()),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 1))),
    }
    write(tmp_path / f"out.{suffix}", Batch(pa.record_batch(columns)), answers=[])
    (row,) = load(tmp_path / f"out.{suffix}")
    assert row["id"] == str(uuid.UUID(int=1))
    assert row["image"] == ("[1,1]" if suffix == "csv" else [1, 1])


def test_a_failed_job_leaves_the_old_output_and_nothing_else(tmp_path):
    path = tmp_path / "out.parquet"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), OutputWriter(path, IDS.columns.schema, SCORE, inputs=[]) as writer:
        writer.write(IDS, SCORES)
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400])
def test_a_replaced_file_keeps_its_readers(mode, tmp_path):
    (path := tmp_path / "out.csv").touch()
    path.chmod(mode)
    with OutputWriter(path, IDS.columns.schema, SCORE, inputs=[]) as writer:
        writer.write(IDS, SCORES)
        assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [mode, mode]
    assert path.stat().st_mode & 0o777 == mode and "score" in path.read_text()


def test_an_input_is_never_replaced_under_any_name(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("a\n1\n")
    (tmp_path / "link.csv").symlink_to(path)
    for to in (path, path.as_uri(), tmp_path / "link.csv", f"{tmp_path}/../{tmp_path.name}/in.csv"):
        with pytest.raises(InvalidInput, match="would replace the input"):
            write(to, inputs=DataSet(path).files)
    assert path.read_text() == "a\n1\n"


def test_no_rows_still_give_the_columns(tmp_path):
    for name in ("out.parquet", "out.csv"):
        with OutputWriter(tmp_path / name, IDS.columns.schema, SCORE, inputs=[]):
            pass
        assert DataSet(tmp_path / name).schema.names == ["id", "score"]


def test_a_first_batch_of_bad_rows_does_not_decide_an_output_of_unknown_rank(tmp_path):
    with OutputWriter(
        tmp_path / "out.parquet", pa.schema([]), [TensorSpec("y", "i8", None)], inputs=[]
    ) as writer:
        writer.write(IDS, [])
        writer.write(IDS, [(np.arange(3), {"y": np.ones((3, 1), int)})])
    assert [row["y"] for row in load(tmp_path / "out.parquet")] == [None] * 3 + [[1]] * 3


def test_files_of_differing_types_pass_through_as_one(tmp_path):
    for i, values in enumerate([[None], [1], [2.5]]):
        pq.write_table(pa.table({"v": values}), tmp_path / f"{i}.parquet")
    data = DataSet(tmp_path)
    with OutputWriter(tmp_path / "out.arrow", data.schema, SCORE, inputs=data.files) as writer:
        for batch in data.batches():
            writer.write(batch, [])
    assert [row["v"] for row in load(tmp_path / "out.arrow")] == [None, 1, 2.5]


def test_wrong_places_and_wrong_outputs(tmp_path):
    (tmp_path / "folder.csv").mkdir()
    for name, message in {
        "out.xlsx": r"ends in \.parquet",
        "folder.csv": "got a folder",
        "no/out.csv": "its folder",
    }.items():
        with pytest.raises(InvalidInput, match=message):
            write(tmp_path / name)
    with pytest.raises(ModelError, match="one row for each of 3 rows"):
        write(tmp_path / "out.csv", answers=[(np.arange(3), {"score": np.zeros(2)})])


def test_one_row_adds_a_format_to_writing_reading_and_messages(tmp_path, monkeypatch):
    code = {"reader": "parquet_arrow:ParquetReader", "writer": "parquet_arrow:parquet_writer"}
    monkeypatch.setitem(FORMATS, "new", Format(name="new", title="New", suffixes=(".new",), **code))
    with OutputWriter(tmp_path / "out.new", IDS.columns.schema, SCORE, inputs=()) as writer:
        writer.write(IDS, SCORES)
    for dataset in (DataSet(tmp_path), DataSet(tmp_path / "out.new", format="new")):
        (batch,) = dataset.batches()
        assert batch.columns.to_pylist() == pq.read_table(tmp_path / "out.new").to_pylist()
        assert len(batch) == len(IDS)
    with pytest.raises(InvalidInput, match=r"or \.new;"):
        OutputWriter(tmp_path / "out.old", IDS.columns.schema, SCORE, inputs=())
