"""Delta tables that `deltalake` wrote, held against its own query engine."""

import base64
import datetime
import json
import pickle
import struct

import deltalake
import pyarrow as pa
import pytest

from rowcall.data.dataset import DataSet
from rowcall.errors import InvalidInput

DAY = datetime.date(2024, 2, 29)
Z85 = bytes.maketrans(
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
)


def rows(location):
    """Read here, and from pickled parts as on Spark."""
    data = DataSet(location)
    found = [row for batch in data.batches() for row in batch.columns.to_pylist()]
    parts = pickle.loads(pickle.dumps(list(data.parts())))
    assert found == [
        row for p in parts for b in p.batches(data.schema.names) for row in b.columns.to_pylist()
    ]
    return found


def reference(path):
    return sorted(pa.table(deltalake.DeltaTable(path).scan()).to_pylist(), key=lambda row: row["n"])


def commit(path, *actions):
    version = len(list((path / "_delta_log").glob("*.json")))
    (path / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def logged(path, kind):
    actions = map(json.loads, (path / f"_delta_log/{0:020}.json").read_text().splitlines())
    return [action[kind] for action in actions if kind in action]


@pytest.mark.parametrize("settings", [{}, {"delta.columnMapping.mode": "name"}])
def test_only_the_rows_of_the_latest_version_are_read(settings, tmp_path):
    path = tmp_path / "my table"
    columns = {"n": [1, 2, 3, 4], "shop": ["a b%/", "a b%/", None, "007"], "day": [DAY] * 4}
    columns |= {"items": [[{"sku": "x", "count": n}] for n in range(4)]}
    columns |= {"at": [datetime.datetime(2024, 1, 1, n, tzinfo=datetime.UTC) for n in range(4)]}
    deltalake.write_deltalake(path, pa.table(columns), partition_by=["shop", "day"], configuration=settings)
    table = deltalake.DeltaTable(path)
    table.delete("n = 2")
    table.create_checkpoint()
    table.update({"n": "30"}, predicate="n = 3")
    assert [row["n"] for row in reference(path)] == [1, 4, 30]
    for location in (path, f"{path}/", path.as_uri()):
        assert sorted(rows(location), key=lambda row: row["n"]) == reference(path)
    assert {row["day"] for batch in DataSet(path).batches(["day"]) for row in batch.columns.to_pylist()} == {
        DAY
    }


def test_older_files_lack_a_column_that_was_added(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"n": [1], "s": [{"a": 1}]}))
    later = pa.table({"n": [2], "s": [{"a": 2, "b": "x"}], "new": [0.5]})
    deltalake.write_deltalake(tmp_path, later, mode="append", schema_mode="merge")
    assert rows(tmp_path) == [{"n": 1, "s": {"a": 1, "b": None}, "new": None}, *later.to_pylist()]


@pytest.mark.parametrize("scheme", ["file:", "file://"])
def test_a_shallow_clone_reads_the_files_of_its_source(scheme, tmp_path):
    source, clone = tmp_path / "my table", tmp_path / "clone"
    deltalake.write_deltalake(source, pa.table({"n": [1, 2]}))
    deltalake.write_deltalake(clone, pa.table({"n": [0]}))
    (add,) = logged(source, "add")
    commit(clone, {"add": add | {"path": f"{source.as_uri()}/{add['path']}".replace("file://", scheme)}})
    assert sorted(rows(clone), key=lambda row: row["n"]) == reference(clone) == [{"n": n} for n in range(3)]


def test_deletion_vectors_are_applied(tmp_path, monkeypatch):
    monkeypatch.setattr("rowcall.data.batch.MAX_ROWS", 32_768)
    path, settings = tmp_path / "my table", {"delta.enableDeletionVectors": "true"}
    table = pa.table({"n": range(40_000), "shop": ["a b%"] * 40_000})
    deltalake.write_deltalake(path, table, partition_by="shop", configuration=settings)
    before = DataSet(path).files[0].modified
    # deltalake does not write them. This is an inline one: a Roaring bitmap with one array of positions.
    gone = [0, 5, 32_768, 39_000]
    bitmap = struct.pack("<IQIIIHHI4H", 1681511377, 1, 0, 12346, 1, 0, len(gone) - 1, 16, *gone)
    vector = {"storageType": "i", "pathOrInlineDv": base64.b85encode(bitmap).translate(Z85).decode()}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": len(gone)}
    (add,) = logged(path, "add")
    commit(
        path, {"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}}
    )
    expected = [n for n in range(40_000) if n not in gone]
    assert [row["n"] for row in rows(path)] == expected == [row["n"] for row in reference(path)]
    assert [batch.number(0) for batch in DataSet(path).batches()] == [2, 32_770]
    assert DataSet(path).files[0].modified > before  # so that a job does not resume across it


def test_what_cannot_be_applied_is_refused(tmp_path):
    for name in ("future", "by id", "damaged", "emptied", "plain"):
        deltalake.write_deltalake(tmp_path / name, pa.table({"n": [1], "k": [1]}), partition_by="k")
    features = {"readerFeatures": ["timeWarp"], "writerFeatures": ["timeWarp"]}
    commit(tmp_path / "future", {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    (metadata,) = logged(tmp_path / "by id", "metaData")
    commit(tmp_path / "by id", {"metaData": metadata | {"configuration": {"delta.columnMapping.mode": "id"}}})
    (tmp_path / f"damaged/_delta_log/{0:020}.json").write_text("{")
    deltalake.DeltaTable(tmp_path / "emptied").delete()
    cases = {
        "future": "timeWarp",
        "by id": "column mapping by id",
        "damaged": "cannot be read as a Delta table",
        "emptied": "has no rows",
        "plain/k=1": "Delta table's own folder",
        "plain/*/*.parquet": "Delta table's own folder",
        next(tmp_path.glob("plain/*/*.parquet")): "Delta table's own folder",
        "": "Delta table's own folder",
    }
    for name, message in cases.items():
        with pytest.raises(InvalidInput, match=message):
            DataSet(tmp_path / name)
    with pytest.raises(InvalidInput, match="a Delta table"):
        DataSet(tmp_path / "plain", format="parquet")
