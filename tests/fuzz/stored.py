"""What is read from disk: the cache, and users' files."""

import datetime
import io
import json
import math
import tempfile
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import lmdb
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from rowcall import InvalidInput, Signature, TensorSpec
from rowcall.cache.entries import assemble, entries_of, keys_of, unpack
from rowcall.cache.environment import Damaged
from rowcall.cache.generation import Generation, is_intact, new_name, seal
from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.dataset import DataSet
from rowcall.data.formats.csv_sniff import CsvDialect, find_layout
from rowcall.data.formats.parse_numbers import Mark, parse_cell, parse_column
from rowcall.tensors import take_rows
from tests.fuzz.messages import contents

HEADER = 152  # the bytes in use of each of LMDB's two header pages
ROWS = {b"key %d" % n: (b"shapes", b"%d" % n * 40) for n in range(200)}
SIGNATURE = Signature([TensorSpec("x", "float64", (None, None))], [TensorSpec("y", "float64", None)])


def cache_entry(data):
    """Lines are rows and commas part their strings. Only equal rows share a key, and each comes back."""
    table = [line.split(b",") for line in data.split(b"\n")[:16]]
    count, width = len(table), min(map(len, table)) - 1
    numbers = np.frombuffer(b"".join(row[-1][:8].ljust(8, b"\0") for row in table), "f4").reshape(count, 2)
    strings = np.array([row[:width] for row in table], object).reshape(count, width)
    tensors, specs = {"s": strings, "n": numbers}, [TensorSpec("s", bytes, None), TensorSpec("n", "f4", None)]
    keys = keys_of(b"model", tensors, count)
    alone = [take_rows(tensors, [row]) for row in range(count)]
    assert keys == [keys_of(b"model", row, None)[0] for row in alone]
    assert len(set(keys)) == len({repr(contents(row)) for row in alone})
    records = list(map(seal, keys, entries_of(tensors, count)))
    assert all(map(is_intact, keys, records))
    assert contents(assemble([unpack(r[:-5]) for r in records], specs, ["s", "n"])) == contents(tensors)


def cache_entries():
    return [b"", b"a,b,1\nab,,1\na,b,1", b"a\0,1\na,1", b"long" * 30 + b",1\n" + b"long" * 30 + b",2"]


@cache
def _sound_file():
    with tempfile.TemporaryDirectory() as folder:
        generation = Generation(Path(folder, new_name(1, 1 << 20)), writable=True, new=True)
        for half in (list(ROWS)[::2], list(ROWS)[1::2]):
            generation.put((key, seal(key, ROWS[key])) for key in half)
        return generation.path.read_bytes(), generation._env.stat()["psize"]


def cache_header(data):
    """A file with any header is refused, or is read and written with no wrong row and no crash."""
    sound, page = _sound_file()
    file = bytearray(sound)
    for start, piece in ((0, data[:HEADER]), (page, data[HEADER : 2 * HEADER])):
        file[start : start + len(piece)] = piece
    with tempfile.TemporaryDirectory() as folder, suppress(Damaged, lmdb.Error):
        (path := Path(folder, new_name(1, 1 << 20))).write_bytes(file)
        generation = Generation(path, writable=True)
        assert generation.get(list(ROWS))[0].items() <= ROWS.items()
        generation.put((key, seal(key, ROWS[key])) for key in list(ROWS)[::50])
        assert generation.get(list(ROWS))[0].items() <= ROWS.items()


def cache_headers():
    sound, page = _sound_file()
    return [sound[:HEADER] + sound[page : page + HEADER]]


def _rows_of(data, name):
    """The number of each row, or None if the file is refused. Its rows are fed to a model where they fit."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(data)
        try:
            dataset = DataSet(path)
            batches = list(dataset.batches())
        except InvalidInput:
            return None
    for batch in batches:
        batch.columns.validate(full=True)
    with suppress(InvalidInput):
        columns = ColumnMap(dataset.schema, SIGNATURE)
        for batch in batches:
            columns.feed(batch)
    numbers = [batch.number(row) for batch in batches for row in range(len(batch))]
    assert numbers == sorted(set(numbers))
    return numbers


def csv_file(data):
    """No row is lost: in a file without quotes, each line with a digit is a row once rows have begun."""
    if (numbers := _rows_of(data, "rows.csv")) and b'"' not in data:
        filled = {n for n, line in enumerate(data.splitlines(), 1) if any(map(line.count, b"0123456789"))}
        assert {n for n in filled if n > numbers[0]} <= set(numbers)


def csv_layout(data):
    """The sniffing alone, which runs many times as often as whole files can."""
    for dialect in (CsvDialect(), CsvDialect(header_row=len(data) % 4, quotes=False)):
        with suppress(InvalidInput):
            layout = find_layout(data.decode(errors="ignore"), dialect, "rows.csv")
            assert len(layout.schema) <= layout.width


def csv_files():
    clean = "a,b,label\n1.5,2,cat\n-3.25,4000,dog\n"
    texts = [clean, "\ufeffTitle,,\r\n\r\n" + clean, clean.replace(",", ";").replace(".", ","), "a\r1\r\r2"]
    texts += [
        clean.replace(",", "\t"),
        ',a,"b ""c"""\n0,"1,234.5","x\ny"\n1,NA,\n2\n',
        'v\n"[1, 2]"\n"[3, 4]"\n',
    ]
    return [text.encode() for text in texts]


def jsonl_file(data):
    """No row is lost: each line that is not blank is a row, good or bad."""
    if (numbers := _rows_of(data, "rows.jsonl")) is not None:
        lines = data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
        if b"".join(lines).lstrip().startswith(b"["):  # an array, whose items are the rows
            lines = [b"item"] * len(json.loads(data.decode("utf-8-sig"), parse_int=len))
        assert numbers == [n for n, line in enumerate(lines, 1) if line.strip()]


def jsonl_files():
    rows = [{"a": 1, "b": 2.5}, {"b": None, "c": "é", "a": 2**60}, {"v": [[1, 2]], "s": {"t": "2024-01-01"}}]
    lines = [json.dumps(row).encode() + b"\n" for row in [*rows, {"a": True, "b": math.nan}, {"v": [1.5, 2]}]]
    return [
        *(one + other for one in lines for other in lines),
        b"[%s]" % b",".join(lines),
        lines[0] + b"\r\n{\n",
    ]


def parquet_file(data):
    _rows_of(data, "rows.parquet")


def parquet_files():
    for columns in ({"a": [1.5, None], "b": [1, 2]}, {"s": ["é", "a"]}, {"v": [[1.0, 2.0], [3.0, 4.0]]}):
        for table in (pa.table(columns), pa.table(columns)[:0]):
            pq.write_table(table, saved := io.BytesIO(), row_group_size=1, store_schema=False)
            yield saved.getvalue()
    pq.write_table(pa.table({"s": ["é", None] * 200}), saved := io.BytesIO())  # read as a dictionary
    yield saved.getvalue()


@cache
def _workbook():
    book, saved = openpyxl.Workbook(), io.BytesIO()
    day = datetime.datetime(2024, 1, 2, 3)
    for row in [
        ["Title"],
        [],
        ["a", "b", "c"],
        [1.5, "2,5", day],
        ["#N/A", "=A4", True],
        [None, 2, day.time()],
    ]:
        book.active.append(row)
    book.active.merge_cells("A5:A6")
    book.save(saved)
    with zipfile.ZipFile(saved) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def workbook_sheet(data):
    """`data` is a sheet's XML, in a workbook that is otherwise sound."""
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        for name, content in (_workbook() | {"xl/worksheets/sheet1.xml": data}).items():
            archive.writestr(name, content)
    _rows_of(saved.getvalue(), "rows.xlsx")


def workbook_sheets():
    return [_workbook()["xl/worksheets/sheet1.xml"]]


def numeral(data):
    """A column that Arrow reads at once holds the numbers that its cells do one by one."""
    text = data.decode(errors="ignore")
    for mark in Mark:
        column = parse_column(pa.array([text]), mark)
        try:
            value = parse_cell(text, mark)
        except InvalidInput:
            assert column is None
        else:
            assert column is None or np.array_equal(column[0].as_py(), value, equal_nan=True)


def numerals():
    return [
        b"1",
        b" -1.5e3 ",
        b"1,234.5",
        b"1.234,5",
        b"nan",
        b"-Infinity",
        b"True",
        b"[1, [2]]",
        b"9" * 20,
        "\u00a01,234".encode(),
    ]
