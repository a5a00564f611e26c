"""What pyarrow leaves unchecked, or has no kernel for."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import rowcall
from rowcall import InvalidInput, Signature, TensorSpec
from rowcall.data.batch import BATCH_BYTES
from rowcall.data.dataset import DataSet
from rowcall.errors import BadData


def same(dtype):
    specs = ([TensorSpec(name, dtype, [None])] for name in "xy")
    return rowcall.load(lambda x: x, signature=Signature(*specs), independence="independent")


def damage(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))


def test_a_parquet_page_that_fails_its_checksum_is_not_read(tmp_path):
    values, path = np.arange(100) + 0.5, tmp_path / "in.parquet"
    pq.write_table(pa.table({"x": values}), path, compression=None, write_page_checksum=True)
    damage(path, values[50].tobytes(), values[1].tobytes())
    with pytest.raises(BadData, match=r"in\.parquet cannot be read.*checksum"):
        list(DataSet(path).batches())


def test_wrong_offsets_and_wrong_utf8_are_the_files_fault(tmp_path):
    table, path = pa.table({"x": ["aaaa", "bbbbbbb", "cc"]}), tmp_path / "in.arrow"
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    damage(path, np.int32([0, 4, 11, 13]).tobytes(), np.int32([0, 2**30, 11, 13]).tobytes())
    pq.write_table(pa.table({"x": pa.array([b"\xff"]).view(pa.string())}), tmp_path / "in.parquet")
    for name, cause in (("in.arrow", "[oO]ffset"), ("in.parquet", "UTF8")):
        with pytest.raises(BadData, match=f"{name} cannot be read.*{cause}"):
            list(DataSet(tmp_path / name).batches())


@pytest.mark.parametrize(
    "column",
    [
        pa.DictionaryArray.from_arrays([0, None, 1], pa.array(["a", "b"], pa.string_view())),
        pa.array([["a"], None, ["b"]], pa.large_list(pa.string_view())),
    ],
    ids=["categories", "lists"],
)
def test_text_as_polars_hands_it_over(column, tmp_path):
    rowcall.predict(same(str), pa.table({"x": column}), to=tmp_path / "out.parquet", on_error="keep")
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (written["x"], written["y"]) == (column.to_pylist(), ["a", None, "b"])


def test_any_byte_but_zero_is_true(tmp_path):
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, 5], pa.int8()))
    rowcall.predict(same(float), pa.table({"x": flags}), to=tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["y"].to_pylist() == [0, 1, 1]


def test_a_dictionary_counts_as_large_as_it_decodes():
    column = pa.DictionaryArray.from_arrays(np.zeros(30_000, np.int32), ["a" * 100_000])
    sizes = [len(batch) for batch in DataSet(pa.table({"x": column})).batches()]
    assert sum(sizes) == 30_000 and max(sizes) * 100_000 < 2 * BATCH_BYTES


def test_types_that_have_no_text_are_refused(tmp_path):
    table = pa.table({"x": [1.0], "runs": pc.run_end_encode([1]), "span": [pa.MonthDayNano([1, 1, 1])]})
    for name in ("out.csv", "out.jsonl"):
        with pytest.raises(InvalidInput, match=r"run_end_encoded.*keep="):
            rowcall.predict(same(float), table, to=tmp_path / name, keep="runs")
    with pytest.raises(InvalidInput, match="by="):
        rowcall.evaluate(same(float), table.append_column("l", [[1.5]]), label="l", by="span")


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("rowcall.data.formats.json.lines._LONGEST_LINE", 1 << 20)
    (tmp_path / "in.jsonl").write_text('{"x": "' + "a" * (2 << 20))
    with pytest.raises(BadData, match="lines of at most 1 MiB"):
        DataSet(tmp_path / "in.jsonl")
