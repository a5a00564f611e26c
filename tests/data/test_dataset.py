import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from rowcall.data.batch import BATCH_BYTES
from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.dataset import DataSet
from rowcall.errors import InvalidInput
from rowcall.tensors import Signature, TensorSpec

X = np.arange(24, dtype=np.float32).reshape(8, 3) / 4
TABLE = pa.table({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2]})


def features(data, shape=(None, 3)):
    columns = ColumnMap(data.schema, Signature([TensorSpec("x", "f4", shape)], [TensorSpec("y", "f4", None)]))
    feeds = [columns.feed(batch) for batch in data.batches(columns.columns)]
    assert [feed.errors for feed in feeds] == [{}] * len(feeds)
    return np.concatenate([group.inputs["x"] for feed in feeds for group in feed.groups])


def rows(data, columns=None):
    return [row for batch in data.batches(columns) for row in batch.columns.to_pylist()]


def save(path, table=TABLE):
    path.parent.mkdir(parents=True, exist_ok=True)
    kinds = path.suffixes
    with pa.output_stream(str(path)) as stream:
        if ".parquet" in kinds:
            pq.write_table(table, stream, row_group_size=3)
        elif ".jsonl" in kinds:
            stream.write("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode())
        elif ".csv" in kinds or ".tsv" in kinds:
            csv.write_csv(table, stream, csv.WriteOptions(delimiter="," if ".csv" in kinds else "\t"))
        elif ".npz" in kinds:
            np.savez_compressed(stream, **{name: table[name].to_numpy() for name in table.column_names})
        else:
            with (pa.ipc.new_stream if ".arrows" in kinds else pa.ipc.new_file)(
                stream, table.schema
            ) as writer:
                writer.write_table(table, 3)
    return path


@pytest.mark.parametrize(
    "suffix", ["parquet", "csv", "tsv", "jsonl", "arrow", "arrows", "npz", "csv.gz", "tsv.bz2", "jsonl.zst"]
)
def test_every_format_gives_the_same_rows_by_path_and_by_uri(tmp_path, suffix):
    path = save(tmp_path / f"my rows.{suffix}")
    for location in (path, str(path), path.as_uri(), tmp_path, tmp_path.as_uri() + "/my*"):
        np.testing.assert_array_equal(features(DataSet(location)), X)
    batches = DataSet(path).batches(["c", "a"])
    assert [b.columns for b in batches] == [b.columns for b in batches]
    assert {tuple(b.columns.schema.names) for b in batches} == {("c", "a")}
    assert list(batches)[-1].done == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    "data",
    [
        TABLE,
        TABLE.to_batches()[0],
        pa.concat_tables([TABLE[:0], TABLE[:5], TABLE[5:]]),
        pd.DataFrame(X),
        pd.DataFrame(X, index=[5, 3, 9, 1, 0, 2, 4, 8]),
        pd.DataFrame({"x": list(X)}),
        X,
        np.asfortranarray(X.astype(">f8")),
        np.rec.fromarrays(X.T, names="a,b,c"),
        {"x": X, "id": np.arange(8)},
        {"x": X.tolist()},
        {"a": X[:, 0], "b": X[:, 1].tolist(), "c": pd.Series(X[:, 2])},
    ],
)
def test_data_in_memory(data):
    np.testing.assert_array_equal(features(DataSet(data)), X)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda a: a.astype(">f8")])
def test_npy_and_npz_stream_in_any_memory_order(tmp_path, layout):
    images = np.random.default_rng(0).random((3000, 20, 25), np.float32)
    np.save(tmp_path / "x.npy", layout(images))
    np.savez(tmp_path / "x.npz", x=layout(images))
    for name in ("x.npy", "x.npz"):
        data = DataSet(tmp_path / name)
        assert len(list(data.batches())) > 1
        np.testing.assert_array_equal(features(data, (None, 20, 25)), images)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_the_fields_of_an_npy_file_keep_their_names(tmp_path):
    names = ["价格\xa0元", "é"]
    np.save(tmp_path / "x.npy", np.ones(2, [(name, "f8") for name in names]))
    (batch,) = DataSet(tmp_path / "x.npy").batches()
    assert batch.columns.to_pydict() == {name: [1, 1] for name in names}


def test_a_folder_is_read_in_natural_order_without_its_clutter(tmp_path, caplog):
    for i in (10, 2, 1):
        save(tmp_path / f"part-{i}.parquet", pa.table({"i": [i]}))
    for name in ("_SUCCESS", ".part-1.parquet.crc", "README.md", "Thumbs.db"):
        (tmp_path / name).write_text("clutter")
    assert rows(DataSet(tmp_path)) == [{"i": 1}, {"i": 2}, {"i": 10}]
    assert not caplog.text
    save(tmp_path / "_old.parquet", pa.table({"i": [0]}))
    with pytest.raises(InvalidInput, match=r"_old\.parquet may be data"):
        DataSet(tmp_path)
    assert len(rows(DataSet(tmp_path / "[!_]*"))) == 3
    (tmp_path / "_old.parquet").unlink()
    (tmp_path / "more.docx").write_text("data")
    with pytest.raises(InvalidInput, match=r"more\.docx.*format="):
        DataSet(tmp_path)


def test_globs_stop_at_folders_unless_doubled(tmp_path):
    for i, name in enumerate(["a.csv", "sub/b.csv", "sub/deep/c.csv", "z[1].csv"]):
        save(tmp_path / name, pa.table({"i": [i]}))
    for pattern, expected in {
        "*.csv": "03",
        "*/*.csv": "1",
        "**/*.csv": "0123",
        "s*": "12",
        "z[1].csv": "3",
    }.items():
        assert "".join(row["i"] for row in rows(DataSet(tmp_path / pattern))) == expected


def test_partition_folders_are_columns(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 2], "kind": ["a b", None]}), tmp_path, ["kind"])
    assert rows(DataSet(tmp_path)) == [{"x": 2, "kind": None}, {"x": 1, "kind": "a b"}]
    assert rows(DataSet(tmp_path), ["kind"]) == [{"kind": None}, {"kind": "a b"}]


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl", "arrow", "npz"])
def test_later_files_are_matched_by_name(tmp_path, suffix):
    save(tmp_path / f"1.{suffix}", TABLE[:4])
    later = TABLE[4:].select(["c", "a", "b", "b"]).rename_columns(["C", " a", "b", "extra"])
    save(tmp_path / f"2.{suffix}", later)
    np.testing.assert_array_equal(features(DataSet(tmp_path)), X)
    assert {batch.left_out for batch in DataSet(tmp_path).batches()} == {(), ("extra",)}


def test_a_later_file_without_a_needed_column_is_named(tmp_path):
    data = DataSet([save(tmp_path / "1.parquet"), save(tmp_path / "2.parquet", TABLE.select(["a", "b"]))])
    assert len(rows(data, ["a"])) == 16
    with pytest.raises(InvalidInput, match=r"2\.parquet lacks 'c'"):
        rows(data)


def test_formats_may_be_mixed(tmp_path):
    paths = [save(tmp_path / "a.parquet", TABLE[:2]), save(tmp_path / "b.csv", TABLE[2:5])]
    np.testing.assert_array_equal(features(DataSet([*paths, save(tmp_path / "c.jsonl", TABLE[5:])])), X)


def test_files_without_rows_are_passed_over(tmp_path):
    (tmp_path / "0.csv").touch()
    (tmp_path / "0a.csv").write_text("a,b,c\n")
    (tmp_path / "2.csv").write_text("a,b,c")
    (tmp_path / "3.csv").write_text("\n")
    save(tmp_path / "1.csv")
    save(tmp_path / "4.parquet", TABLE[:0])
    np.testing.assert_array_equal(features(DataSet(tmp_path)), X)


def test_row_groups_come_in_order_with_their_numbers_here_and_from_pickled_parts(tmp_path):
    count = 600_000
    pq.write_table(pa.table({"n": np.arange(1, count + 1)}), tmp_path / "n.parquet", row_group_size=150_000)
    data = DataSet(tmp_path / "n.parquet")
    parts = pickle.loads(pickle.dumps(list(data.parts())))
    assert len(parts) == 4
    for batches in (list(data.batches()), [batch for part in parts for batch in part.batches(["n"])]):
        assert np.array_equal(np.concatenate([b.columns["n"] for b in batches]), np.arange(1, count + 1))
        assert [b.number(0) for b in batches] == [b.columns["n"][0].as_py() for b in batches]
        assert [b.done for b in batches] == pytest.approx([b.number(len(b) - 1) / count for b in batches])


def test_one_huge_row_group_is_never_in_memory_whole(tmp_path):
    values = np.random.default_rng(0).random(40_000 * 1000, np.float32)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 1000)})
    pq.write_table(table, tmp_path / "x.parquet", use_dictionary=False, compression="none")
    code = (
        "import sys, pyarrow; from rowcall.data.dataset import DataSet\n"
        "print(max(b.columns.nbytes for b in DataSet(sys.argv[1]).batches()))\n"
        "print(pyarrow.default_memory_pool().max_memory())"
    )
    largest, peak = map(int, subprocess.check_output([sys.executable, "-c", code, tmp_path]).split())
    assert largest < 2 * BATCH_BYTES
    assert peak < values.nbytes / 2


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "npz", "csv.gz"])
def test_a_file_that_was_cut_short_is_named(tmp_path, suffix):
    path = save(tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InvalidInput, match=f"cut.{suffix} cannot be read"):
        rows(DataSet(path))


def test_what_cannot_be_a_data_set_says_why(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    np.savez(tmp_path / "both.npz", train=X, test=X[:2])
    np.save(tmp_path / "cut.npy", X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-12])
    (tmp_path / "empty").mkdir()
    (tmp_path / "twice.csv").write_text("a,b,a\n1,2,3\n")
    cases = {
        "objects.npy": "pickled objects",
        "both.npz": "8 in 'train', 2 in 'test'",
        "cut.npy": "ends before the 8 rows",
        "absent.csv": "no such file",
        "*.parquet": "no data files match",
        "empty": "no data files in this folder",
        "twice.csv": "more than one column is called 'a'",
    }
    for name, message in cases.items():
        with pytest.raises(InvalidInput, match=message):
            rows(DataSet(tmp_path / name))
    assert len(rows(DataSet(tmp_path / "both.npz"), ["test"])) == 2
    with pytest.raises(InvalidInput, match="2 in 'a', 1 in 'b'"):
        DataSet({"a": [1, 2], "b": [1]})
    with pytest.raises(InvalidInput, match="got int"):
        DataSet(3)
