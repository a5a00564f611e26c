"""JSON arrays, plain lines, encodings, and column names that are only alike."""

import gzip
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowcall
from rowcall import Signature, TensorSpec
from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.dataset import DataSet
from rowcall.data.formats.json.array import items_as_lines
from rowcall.errors import BadData, InvalidInput
from tests.jobs.harness import command, model_of, total

RECORDS = [{"name": 'Zoë, "the" [1]\n€', "a": 1.5, "b": 2}, {"name": "}", "a": 3, "b": 9007199254740993}]
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('[]{},"\\\n é€'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a],"), inner, max_size=3),
    max_leaves=6,
)


def rows(path, **options):
    return [row for batch in DataSet(path, **options).batches() for row in batch.columns.to_pylist()]


@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 0, 2]), st.integers(1, 40))
def test_an_array_gives_its_items_wherever_the_chunks_end(items, indent, size):
    text = json.dumps(items, indent=indent, ensure_ascii=False).encode() + b" \n"
    chunks = [(text[start : start + size], 0) for start in range(0, len(text), size)]
    lines = b"".join(block for block, _ in items_as_lines(chunks, "a.json", 1 << 20))
    assert list(map(json.loads, lines.splitlines())) == items


def test_a_json_file_holds_an_array_or_lines(tmp_path):
    pretty = "\ufeff\r\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(pretty.encode())
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(json.dumps(RECORDS).encode()))
    (tmp_path / "c.json").write_text("\n".join(map(json.dumps, RECORDS)))
    (tmp_path / "d.json").write_text("[ ]")
    assert rows(tmp_path) == RECORDS * 3
    (tmp_path / "a.json").write_text('[{"a": 1, "b": 2},\n\n 7, {"a": 1, "b": "x"}]')
    errors = rowcall.predict(model_of(total), tmp_path / "a.json", on_error="keep")["error"].to_pylist()
    assert "row 2: expected one JSON object" in errors[1]
    assert "row 3, column 'b'" in errors[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1}, {"a": 2}', "row 2: expected a valid JSON array, got the end of the file"),
        ('[{"a": 1},]', "row 2: expected a valid JSON array, got ']'"),
        ('[{"a": 1} {"a": 2}]', "row 1.*in place of a comma"),
        ('[{"a": 1}]\n[{"a": 2}]', "after an array"),
        ("[[1, 2], [3, 4]]", "one array of objects"),
        ('{\n"data": [\n{\n"a": 1\n}\n]\n}', "one array of objects"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_broken_array_is_refused(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(BadData, match=message):
        rows(tmp_path / "a.json")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_each_line_is_a_row_as_it_was_typed(end, tmp_path):
    texts = ['"Open, with\ta tab', "  None ", "a\u2028b\x0c"]
    (tmp_path / "a.log").write_bytes(("\ufeff" + end.join([texts[0], "", *texts[1:]])).encode())
    data = DataSet(tmp_path / "a.log", format="lines")
    found = {
        b.number(i): text for b in data.batches() for i, text in enumerate(b.columns["text"].to_pylist())
    }
    assert found == dict(enumerate([texts[0], "", *texts[1:]], 1))


def test_lines_feed_a_text_or_a_number(tmp_path):
    (tmp_path / "a.txt").write_text("12\n3.5\n")
    signature = Signature([TensorSpec("text", str, (None,))], [TensorSpec("y", int, (None,))])
    length = rowcall.load(lambda text: [len(each) for each in text], signature=signature)
    for model, expected in ((length, [2, 3]), (model_of(lambda x: x, takes=(None,)), [12, 3.5])):
        assert rowcall.predict(model, tmp_path / "a.txt", format="lines")["y"].to_pylist() == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "shift_jis"])
@pytest.mark.parametrize("format", ["csv", "json", "jsonl", "lines"])
def test_another_encoding_is_read_once_it_is_named(encoding, format, tmp_path):
    word = "日本" if encoding == "shift_jis" else "Zoë€"
    line = json.dumps({"text": word}, ensure_ascii=False)
    count = 30_000 if format == "csv" else 2  # past the sample that gives a CSV file's layout
    text = {"csv": "text\r\n" + f"{word}\r\n" * count, "json": f"[{line},{line}]", "jsonl": f"{line}\n" * 2}
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.get(format, f"{word}\n" * 2).encode(encoding)))
    assert rows(tmp_path / "a.gz", format=format, encoding=encoding) == [{"text": word}] * count
    with pytest.raises(BadData, match=r"a\.gz is not UTF-8 text.*encoding="):
        rows(tmp_path / "a.gz", format=format)


def test_a_wrong_encoding_is_named(tmp_path, digits):
    (tmp_path / "a.csv").write_bytes(digits.csv.read_text().encode("utf-16"))
    arguments = "evaluate", digits.path, tmp_path / "a.csv", "--label", "label"
    assert "--encoding utf-16" in command(*arguments, status=1).stderr
    with pytest.raises(BadData, match="is not ascii text"):
        rows(tmp_path / "a.csv", encoding="ascii")
    for name in ("ansi-ish", "hex"):
        with pytest.raises(InvalidInput, match="encoding=: expected a name"):
            rows(tmp_path / "a.csv", encoding=name)


def mapped(inputs, columns):
    signature = Signature(
        [TensorSpec(name, float, (None,)) for name in inputs], [TensorSpec("y", float, None)]
    )
    schema = pa.schema(dict.fromkeys(columns, pa.float64()))
    return [column for (column,) in ColumnMap(schema, signature).inputs.values()]


def test_names_match_apart_from_spaces_underscores_and_case():
    assert mapped(["bill_length_mm", "BodyMass"], ["body mass", " Bill Length MM"]) == [
        " Bill Length MM",
        "body mass",
    ]
    assert mapped(["a_b", "ab"], ["AB", "A_B"]) == ["A_B", "AB"]
    assert mapped(["x_1_11", "x_11_1"], ["X 11 1", "x1 11"]) == ["x1 11", "X 11 1"]
    with pytest.raises(InvalidInput, match="one column called 'a_b', got 'a b', 'AB'"):
        mapped(["a_b", "c"], ["a b", "AB", "c"])
    for columns in (["ab", "c"], ["a b", "c"]):  # one column never feeds two inputs
        with pytest.raises(InvalidInput, match="cannot tell which columns feed the input a_b"):
            mapped(["a_b", "ab"], columns)


def test_later_files_match_in_the_same_way(tmp_path):
    for name, text in {"1": "a_b,ab\n1,2\n", "2": "AB,A_B\n4,3\n", "3": "A B,c\n5,6\n"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    assert rows(tmp_path / "[12].csv") == [{"a_b": "1", "ab": "2"}, {"a_b": "3", "ab": "4"}]
    with pytest.raises(InvalidInput, match=r"3\.csv lacks"):
        rows(tmp_path)
