import csv
import io
import json
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rowcall.data.columns import to_numpy
from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.dataset import DataSet
from rowcall.data.formats import csv as csv_format
from rowcall.data.formats.json import lines as jsonl
from rowcall.data.formats.parse_numbers import Mark, parse_cell, parse_column
from rowcall.errors import InvalidInput
from rowcall.tensors import Signature, TensorSpec

CLEAN = "a,b,label\n1.5,2,cat\n-3.25,4000,dog\n"
VALUES = [[1.5, 2], [-3.25, 4000]]


@pytest.fixture
def read(tmp_path):
    def read(text, name="rows.csv", dtype="f8", shape=(None, 2), inputs=None, label=None, **options):
        """The features, the labels, the errors and the columns that pass through."""
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        data = DataSet(tmp_path / name, **options)
        signature = Signature([TensorSpec("x", dtype, shape)], [TensorSpec("y", "f4", None)])
        columns = ColumnMap(data.schema, signature, inputs=inputs, label=label)
        found = {"x": [], "labels": [], "errors": [], "kept": []}
        for batch in data.batches(columns.columns):
            feed = columns.feed(batch, labels=True)
            found["errors"] += [
                str(error).removeprefix(f"{tmp_path / name}, ") for error in feed.errors.values()
            ]
            found["kept"] += batch.columns.select(columns.kept.names).to_pylist()
            for group in feed.groups:
                found["x"] += group.inputs["x"].tolist()
                found["labels"] += group.labels.tolist() if label else []
        return found

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\n,,\n  \n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("cat", "cat,").replace("dog", "dog,"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("4000", "4.000"),
        CLEAN.replace("4000", '"4,000"').replace("-", "\u2212"),
        CLEAN.replace("1.5", '"1,5"').replace("-3.25", '"-3,25"'),
        CLEAN.replace("a,b,label", " A , B ,LABEL "),
        CLEAN.replace("a,b", "true,inf"),
        "sep=,\n" + CLEAN,
        "\n\nPets\n" + CLEAN,
        "Pets,,\nMade in 2024,,\n,,\n" + CLEAN,
        "Pets, by weight\n\n" + CLEAN,
        ",a,b,label\n0,1.5,2,cat\n1,-3.25,4000,dog\n",
        "0,1,label\n1.5,2,cat\n-3.25,4e3,dog\n",
    ],
)
def test_csv_as_people_save_it(read, text):
    found = read(text, label="label")
    assert (found["x"], found["labels"], found["errors"]) == (VALUES, ["cat", "dog"], [])


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("1.5,2\n-3.25,4000\n", "header_row=0", {"header_row": 0}),
        ("1.5,2,Good,day,all\n-3.25,4000,Bad,night,all\n", "header_row=0", {"header_row": 0}),
        ("2023,2024\n1.5,2\n-3.25,4000\n", "header_row=1", {"header_row": 1}),
        ('a\tb\tc\n1.5\t2\t"Fine\n-3.25\t4000\tthe "best"\n', "row 2.*quotes=False", {"quotes": False}),
    ],
)
def test_an_ambiguous_layout_names_the_option_that_settles_it(read, text, message, options):
    with pytest.raises(InvalidInput, match=message):
        read(text)
    assert read(text, **options)["x"] == VALUES


@pytest.mark.parametrize("text", ["1,2,3\n4,5,6\n", "0,1\n1,1\n", "0,dull\n1,fine\n"])
def test_a_first_row_of_small_numbers_is_not_taken_for_names(read, text):
    with pytest.raises(InvalidInput, match="header_row=0"):
        read(text)


def test_a_header_without_rows_says_so(read):
    with pytest.raises(InvalidInput, match="expected rows below the header"):
        read("a,b,c\n")
    assert read("a,b\n")["x"] == []


def test_lines_of_prose_are_not_taken_for_a_title_and_a_header(read):
    text = "review\nGood, but slow\nCheap, and it shows\nLoud, really\n"
    with pytest.raises(InvalidInput, match="may be a title or the header"):
        read(text, dtype=str, shape=[None])
    assert read(text, dtype=str, shape=[None], delimiter="tab")["x"] == text.splitlines()[1:]


def test_a_number_that_may_be_thousands_is_not_guessed(read):
    text = "a;b\n1.234;2\n"
    assert "row 2, column 'a': '1.234' may be a decimal or" in read(text)["errors"][0]
    assert read(text, decimal=".")["x"] == [[1.234, 2]]
    assert read(text, decimal=",")["x"] == [[1234, 2]]
    assert "decimal=" in read("a;b\n1,5;3,750\n2,5;950\n")["errors"][0]
    assert read("a;b\n1,5;3,750\n2,5;9,125\n")["x"] == [[1.5, 3.75], [2.5, 9.125]]
    assert "decimal=" in read('a,b\n"1,234",2\n')["errors"][0]


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_text_that_is_not_utf8(read, name, encoding):
    text = "a,b,c\n1,2,café\n" if name == "rows.csv" else '{"a": 1, "b": 2, "c": "café"}\n'
    with pytest.raises(InvalidInput, match="is not UTF-8"):
        read(text.encode(encoding), name)


def test_a_byte_that_is_not_utf8_far_into_the_file(read):
    with pytest.raises(InvalidInput, match="is not UTF-8"):
        read(b"a,b,c\n" + b"1,2,x\n" * 20_000 + b"1,2,caf\xe9\n")
    with pytest.raises(InvalidInput, match="is not UTF-8"):
        read(b'{"x":[1,2],"c":"x"}\n' * 30 + b'{"x":[1,2],"c":"caf\xe9"}\n', "rows.jsonl")


def test_half_an_emoji_in_json_is_one_bad_row(read):
    found = read('{"x":[1,2],"t":"\\ud83d\\ude00"}\n{"x":[3,4],"t":"\\ud83d"}\n', "rows.jsonl")
    assert (found["x"], found["kept"][0]) == ([[1, 2]], {"t": "\U0001f600"})
    assert found["errors"] == ["row 2: expected whole characters, got '\\ud83d', which is half of one"]


def test_a_header_below_a_long_preamble(read):
    assert read(f"# {'setting ' * 40}\n" * 300 + CLEAN, header_row=301)["x"] == VALUES


def test_columns_that_pass_through_stay_as_typed(read):
    found = read("zip,land,id,a,b\n007,NA,9007199254740993,1,2\n1.10,null,1e3,3,4\n", inputs="a,b")
    assert found["kept"] == [
        {"zip": "007", "land": "NA", "id": "9007199254740993"},
        {"zip": "1.10", "land": "null", "id": "1e3"},
    ]


def test_bad_rows_are_reported_by_their_row_in_the_file_and_the_rest_go_on(read):
    found = read('Title\na,b,note\n1,2,"two\nlines"\n\n3,oops,x\n5\n,,only a note\n7,8,y,z\n9,10,\n')
    assert found["x"] == [[1, 2], [9, 10]]
    assert found["errors"] == [
        "row 5, column 'b': expected a number, got 'oops'",
        "row 6: expected 3 fields, got 1: '5'",
        "row 7, column 'a': expected a value, got none",
        "row 8: expected 3 fields, got 4: '7,8,y,z'",
    ]
    assert [row["note"] for row in found["kept"]] == ["two\nlines", "x", None, "only a note", "y", None]


def test_text_becomes_integers_exactly_or_not_at_all(read):
    text = "a,b\n9007199254740993,3.0\n1,1.5\n0x10,1\n9223372036854775808,1\n"
    found = read(text, dtype="i8")
    assert found["x"] == [[9007199254740993, 3]]
    assert [error[:5] for error in found["errors"]] == ["row 3", "row 4", "row 5"]
    assert "9007199254740993" in read(text)["errors"][0]


def test_lists_written_as_text(read):
    assert read('id,v\n1,"[1.5, 2]"\n2,"[-3.25, 4000]"\n')["x"] == VALUES


@pytest.mark.parametrize(
    ("name", "head", "line", "last"),
    [
        ("rows.csv", "a,b\n", "1,2\n", "1.5,2"),
        ("rows.csv", "a;b\n", "1;2\n", "1,5;2"),
        ("rows.jsonl", "", '{"a":1,"b":2}\n', '{"a":1.5,"b":2}'),
    ],
)
def test_integers_that_turn_into_decimals_late_stay_on_the_fast_path(
    read, monkeypatch, name, head, line, last
):
    for module in (csv_format, jsonl):
        monkeypatch.setattr(module, "BATCH_BYTES", 1 << 15)
    monkeypatch.setattr(to_numpy, "parse_cell", None)
    monkeypatch.setattr(jsonl, "column_of_values", None)
    assert read(head + line * 30_000 + last, name)["x"] == [[1, 2]] * 30_000 + [[1.5, 2]]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(*[st.text('aé,;"\n\r ', max_size=5)] * 2), max_size=12),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(3, 40),
)
def test_blocks_may_end_anywhere(tmp_path, monkeypatch, texts, ending, block):
    monkeypatch.setattr(csv_format, "BATCH_BYTES", block)
    expected = [[str(number), *pair] for number, pair in enumerate(texts, 2)]
    text = io.StringIO()
    csv.writer(text, lineterminator=ending, quoting=csv.QUOTE_ALL).writerows([["n", "s", "t"], *expected])
    (tmp_path / "rows.csv").write_bytes(text.getvalue().encode())
    batches = list(DataSet(tmp_path / "rows.csv").batches())
    assert [list(row.values()) for batch in batches for row in batch.columns.to_pylist()] == expected
    assert [str(b.number(i)) for b in batches for i in range(len(b))] == [row[0] for row in expected]


@settings(max_examples=400)
@given(
    st.from_regex(r" ?[-+]?[0-9]{0,4}([.,][0-9]{0,4}){0,2}(e-?[0-9])? ?", fullmatch=True),
    st.sampled_from(Mark),
)
def test_a_cell_means_the_same_on_the_fast_path_as_beside_a_bad_row(cell, mark):
    if (fast := parse_column(pa.array([cell]), mark)) is not None:
        assert fast[0].as_py() == parse_cell(cell, mark)


def test_json_lines_report_bad_lines_and_keep_the_rest(read):
    lines = ['{"a":1.5,"b":2}', "", "{oops", '{"b":1}', '{"a":"x","b":1}', "[1]", '{"b":4000,"a":"-3.25"}']
    found = read("\ufeff" + "\r\n".join(lines), "rows.jsonl")
    assert found["x"] == VALUES
    assert found["errors"] == [
        "row 3: expected one JSON object, got '{oops'",
        "row 4, column 'a': expected a value, got none",
        "row 5, column 'a': expected a number, got 'x'",
        "row 6: expected one JSON object, got '[1]'",
    ]


@pytest.mark.parametrize("block", [8, 1 << 20])
def test_json_lines_keep_dates_ids_and_late_keys(read, monkeypatch, block):
    monkeypatch.setattr(jsonl, "BATCH_BYTES", block)
    records = [
        {"x": [1, 2], "day": "2024-01-02", "id": 2**53 + 1, "hash": 2**64 - 1, "mixed": 2**53 + 1},
        {"x": [float("nan"), 4], "day": "2024-01-03", "id": 1, "hash": 1, "mixed": 0.5, "late": {"k": [1]}},
    ]
    found = read("\n".join(map(json.dumps, records)), "rows.jsonl")
    np.testing.assert_array_equal(found["x"], [[1, 2], [np.nan, 4]])
    assert found["kept"] == [
        {"day": "2024-01-02", "id": 2**53 + 1, "hash": str(2**64 - 1), "mixed": str(2**53 + 1), "late": None},
        {"day": "2024-01-03", "id": 1, "hash": "1", "mixed": "0.5", "late": {"k": [1]}},
    ]


def test_true_among_decimals_passes_through_as_true(read):
    found = read('{"x":[1,2],"t":1.5}\n{"x":[1,2],"t":true}\n', "rows.jsonl")
    assert found["kept"] == [{"t": "1.5"}, {"t": "true"}]
    found = read('{"x":[1,2],"t":{"v":1.5}}\n{"x":[1,2],"t":{"v":true}}\n', "rows.jsonl")
    assert found["kept"] == [{"t": '{"v": 1.5}'}, {"t": '{"v": true}'}]


@pytest.mark.parametrize("inputs", [None, "a,b"])
def test_a_decimal_comma_is_not_borrowed_from_another_column(read, inputs):
    text = 'tags,a,b\n"3,7",1.250,2.125\nx,3.500,4.750\ny,1,2\n'
    values = [[1.25, 2.125], [3.5, 4.75], [1, 2]]
    assert read(text, inputs=inputs)["x"] == values
    late = 'tags,a,b\n"3,7",1,1\n' + "x,2,2\n" * 300 + "x,2.125,2\n"
    assert read(late, inputs=inputs)["x"][-1] == [2.125, 2]
    tabs = "tags\ta\tb\n3,7\t1.250\t2.125\nx\t3.500\t4.750\ny\t1\t2\n"
    assert "decimal=" in read(tabs, inputs=inputs)["errors"][0]
    assert read(tabs, inputs=inputs, decimal=".")["x"] == values


def test_a_decimal_point_is_not_borrowed_between_semicolons(read):
    text = "Monat;Preis;Menge\n01.2024;1.250;2\n02.2024;950;4\n"
    assert "decimal=" in read(text, inputs="Preis,Menge")["errors"][0]
    assert read(text, inputs="Preis,Menge", decimal=",")["x"] == [[1250, 2], [950, 4]]


@pytest.mark.parametrize("cell", ["NA", "", "5%", "$5", "5 kg"])
def test_an_id_does_not_stand_in_for_a_feature_that_is_not_plain_numbers(read, cell):
    with pytest.raises(InvalidInput, match=r"'a' may be meant too.*inputs="):
        read("id,a,b\n" + f"7,{cell},2\n" * 250 + "7,1,2\n")


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("Report,Q1 2024,\n,,\nid,a,b\nx,1.5,2\ny,-3.25,4000\n", "header_row=3", {"header_row": 3}),
        ("Report,Q1\n\na,b\n1.5,2\n-3.25,4000\n", "header_row=3", {"header_row": 3}),
        ("1.5e0 2e0\n-3.25e0 4e3\n", "delimiter=' '", {"delimiter": " ", "header_row": 0}),
        ('n, a, b\n "x", 1.5, 2\n "y", -3.25, 4000\n', "a space stands.*quotes=False", {"quotes": False}),
    ],
)
def test_more_layouts_that_need_an_option(read, text, message, options):
    with pytest.raises(InvalidInput, match=message):
        read(text)
    assert read(text, **options)["x"] == VALUES


def test_one_column_with_decimal_commas(read):
    with pytest.raises(InvalidInput, match="delimiter=';' and decimal="):
        read("a\n1,5\n3,25\n", shape=[None])
    assert read("a\n1,5\n3,25\n", shape=[None], delimiter=";", decimal=",")["x"] == [1.5, 3.25]


@pytest.mark.parametrize("first", ["Adelie,Torg,NA,3.5", "Adelie,Torg,?,?"])
def test_a_missing_value_is_not_a_name(read, first):
    with pytest.raises(InvalidInput, match="header_row=0"):
        read(first + "\nAdelie,Torg,1.5,2\nGentoo,Biscoe,2.5,2\n")


def test_rows_that_are_not_read_as_data_get_a_notice(read, caplog):
    assert read("0,1\n1.5,2\n,\n,\n-3.25,4000\n")["x"] == VALUES
    assert "give header_row=0" in caplog.text
    caplog.clear()
    read(CLEAN)
    assert not caplog.text


def test_a_row_may_lack_the_trailing_delimiter_and_a_short_one_keeps_its_cells(read):
    found = read("n,a,b\nw,1,2,\nx,3,4\nshort,5\ny,6,7,\nz,8,9,\n")
    assert found["x"] == [[1, 2], [3, 4], [6, 7], [8, 9]]
    assert [error[:5] for error in found["errors"]] == ["row 4"]
    assert [row["n"] for row in found["kept"]] == ["w", "x", "short", "y", "z"]


@pytest.mark.parametrize("block", [8, 1 << 20])
@pytest.mark.parametrize("first", ['{"b":9}', '{"b":9}\n{"a":9}', '{oops\n{"b":9,"s":"x","t":"y"}'])
def test_json_keys_keep_their_order_when_the_first_lines_lack_some(read, monkeypatch, block, first):
    monkeypatch.setattr(jsonl, "BATCH_BYTES", block)
    assert read(first + '\n{"a":1.5,"b":2}\n{"a":-3.25,"b":4000}\n', "rows.jsonl")["x"] == VALUES


@pytest.mark.parametrize("block", [8, 1 << 20])
def test_large_integers_in_nested_json_are_not_rounded(read, monkeypatch, block):
    monkeypatch.setattr(jsonl, "BATCH_BYTES", block)
    fine = {"id": 2**53 + 1, "score": 0.5}
    first = {"hash": {"k": 2**64 - 1}, "list": [2**53 + 1, 0.5], "late": [2**53 + 1]}
    text = json.dumps({"x": [1, 2], "fine": fine, **first}) + '\n{"x":[1,2],"late":[0.5]}\n'
    kept = read(text, "rows.jsonl")["kept"][0]
    assert kept == {"fine": fine} | {name: json.dumps(value) for name, value in first.items()}


def test_a_date_with_points_is_no_amount(read):
    assert read("d;a;b\n01.02.2020;1,5;2\n")["x"] == [[1.5, 2]]


@pytest.mark.parametrize("space", ["\u00a0", "\u2009", "\x1e"])
def test_odd_spaces_do_not_settle_an_ambiguous_number(read, space):
    found = read(f"a;b\n{space}21.234;1\n2;3\n")
    assert found["x"] == [[2, 3]]
    assert "may be a decimal or a number of thousands" in found["errors"][0]


def test_a_key_may_be_empty(read):
    assert read('{"": 1, "b": 2}\n', "rows.jsonl")["x"] == [[1, 2]]
    assert read('{"": 1, "b": 2}\n', "rows.jsonl", inputs={"x": ["b", ""]})["x"] == [[2, 1]]


def test_a_blank_line_does_not_make_up_for_two_objects_on_one(read):
    found = read('{"a": 1, "b": 2}{"a": 3, "b": 4}\n\n{"a": 5, "b": 6}\n', "rows.jsonl")
    assert found["x"] == [[5, 6]]
    assert found["errors"][0].startswith("row 1: expected one JSON object")


@pytest.mark.parametrize("depth", [70, 600, 5000])
def test_deeply_nested_lists_are_bad_rows(read, depth):
    deep = "[" * depth + "1" + "]" * depth
    for text, name in ((f"v\n[1]\n{deep}\n", "rows.csv"), (f'{{"v": {deep}}}\n', "rows.jsonl")):
        with pytest.raises(InvalidInput) if depth > 99 and name == "rows.jsonl" else nullcontext():
            assert len(read(text, name, shape=(None, 1), inputs={"x": "v"})["errors"]) == 1


@pytest.mark.filterwarnings("error")
def test_a_late_short_row_that_is_not_utf8(read):
    with pytest.raises(InvalidInput, match="not UTF-8 text"):
        read(b"a,b\n" + b"1,2\n" * 30_000 + b"\xff\n")


def test_a_number_with_an_exponent_has_no_thousands(read):
    assert read("a;b\n1,634E+02;1\nNA;2\n")["x"] == [[163.4, 1]]
    assert parse_cell("1,634e2", Mark.EITHER) == parse_cell("1.634e2", Mark.EITHER) == 163.4
    for text, mark in (("1,634e2", Mark.PLAIN), ("1.634e2", Mark.COMMA)):
        with pytest.raises(InvalidInput, match="decimal mark"):
            parse_cell(text, mark)


@given(st.text(',"\n\ra ', max_size=30))
def test_the_quick_check_of_quotes_agrees_with_the_regex(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "quotes.csv").write_text("a,b\n1,2\n")
    reader, block = next(DataSet(path).parts()).open(), text.encode()
    if end := csv_format._rows_with_regular_quotes(block, ","):
        assert reader._rows.fullmatch(block[:end])
