"""Workbooks as people keep them, written by openpyxl."""

import datetime
import re
import zipfile

import openpyxl
import pyarrow as pa
import pytest

import rowcall
from rowcall.data.dataset import DataSet
from rowcall.errors import BadData, InvalidInput
from tests.jobs.harness import model_of, total

ROWS = [["name", "a", "b"], ["ann", 1.5, 2], ["bob", 3, 4], ["cy", 0, -6]]
EXPECTED = {"name": ["ann", "bob", "cy"], "a": [1.5, 3, 0], "b": [2, 4, -6]}


@pytest.fixture
def save(tmp_path):
    def saved(rows, merged=(), hidden=(), **others):
        book = openpyxl.Workbook()
        for name, own in {"Sheet": rows, **others}.items():
            sheet = book[name] if name in book else book.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in own:
                sheet.append(row)
        for cells in merged:
            book["Sheet"].merge_cells(cells)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return saved


def table(path, **options):
    return pa.Table.from_batches(batch.columns for batch in DataSet(path, **options).batches())


@pytest.mark.parametrize(
    ("rows", "merged", "numbers"),
    [
        (ROWS, [], [2, 3, 4]),
        ([["Pets in 2024"], [], *ROWS], ["A1:C1"], [4, 5, 6]),
        ([["Pets"], [], *ROWS], ["A1:C2"], [4, 5, 6]),
        ([[], [], *([None, None, *row] for row in ROWS)], [], [4, 5, 6]),
        ([["Pets"], *([None, *row] for row in ROWS)], [], [3, 4, 5]),
        ([*ROWS[:2], [], [" "], *ROWS[2:], [], [None, " "]], [], [2, 5, 6]),
        ([ROWS[0], [], *ROWS[1:]], ["A1:A2", "B1:B2", "C1:C2"], [3, 4, 5]),
        ([[" name ", "a ", "b"], *ROWS[1:]], [], [2, 3, 4]),
    ],
)
def test_titles_blank_rows_and_margins_make_no_difference(rows, merged, numbers, save):
    path = save(rows, merged)
    (batch,) = (batch.without_blank_rows() for batch in DataSet(path).batches())
    assert (batch.columns.to_pydict(), batch.numbers.tolist()) == (EXPECTED, numbers)


def test_a_header_in_doubt_asks_for_its_row(save):
    with pytest.raises(InvalidInput, match="header_row=0"):
        table(save([[1.5, 2], [3, 4]]))
    assert table(save([[None, 1.5, 2]]), header_row=0).to_pydict() == {"0": [1.5], "1": [2]}
    path = save([["name", "Sizes"], [None, "a", "b"], *ROWS[1:]], ["A1:A2", "B1:C1"])
    with pytest.raises(InvalidInput, match="header_row=2"):
        table(path)
    assert table(path, header_row=2).to_pydict() == EXPECTED


def test_cells_keep_their_types(save, caplog):
    day, noon = datetime.date(2024, 2, 29), datetime.datetime(2024, 3, 1, 12, 30)
    columns = {
        "day": [day, None],
        "when": [datetime.datetime(2024, 2, 29), noon],
        "time": [noon.time(), noon.time()],
        "ok": [True, False],
        "zip": ["00501", "12345"],
        "card": ["12345678901234567890", "9007199254740993"],
        "id": [123456789012345, 7],
        "x": [0.1, 1e-30],
    }
    assert table(save([list(columns), *zip(*columns.values(), strict=True)])).to_pydict() == columns
    assert not caplog.text
    assert table(save([["id"], [1.23456789012345e18]]))["id"].to_pylist() == [1234567890123450000]


@pytest.mark.parametrize(
    ("cells", "other", "expected"),
    [
        (["1.5", 1.234, " 7 "], 0, [1.5, 1.234, 7]),
        (["1,5", 1.234, "1.000,5"], 0, [1.5, 1.234, 1000.5]),
        (["1.234", 1.234, 2], "0,0", [None, 1.234, 2]),
        (["1,234", 1.234, 2], 0, [None, 1.234, 2]),
    ],
)
def test_numbers_stored_as_text_never_change_the_real_ones_beside_them(cells, other, expected, save):
    path = save([["a", "b"], *([cell, other] for cell in cells)])
    assert rowcall.predict(model_of(total), path, on_error="keep")["y"].to_pylist() == expected


def test_a_cell_that_failed_is_not_taken_for_a_missing_value(save):
    path = save([*ROWS, ["di", "#DIV/0!", 1], ["ed", "=B2*2", 1], ["flo", "#N/A", 1], ["gus", 1, 1]])
    result = rowcall.predict(model_of(total), path, on_error="keep", missing_as_nan=True)
    errors = result["error"].to_pylist()
    assert "row 5, column 'a': expected a number, got '#DIV/0!'" in errors[3]
    assert "row 6: column 'a': its formula was never computed" in errors[4]
    assert errors[:3] + errors[5:] == [None] * 5


def test_an_uncomputed_formula_is_no_text_but_may_be_left_out(save):
    path = save([*ROWS, ['=A2&"x"', 1, 1]])
    with pytest.raises(BadData, match="row 5: column 'name': its formula was never computed"):
        rowcall.predict(model_of(total), path)
    assert len(rowcall.predict(model_of(total), path, keep=[])) == 4


def test_a_row_of_totals_is_a_bad_row_here_and_in_csv(save, tmp_path):
    (tmp_path / "a.csv").write_text("name;a;b\r\nann;1;1\r\nbob;2;2\r\nGrand Total;3;3\r\n;;\r\n")
    for path, row in ((save([*ROWS, [], ["Total:", 4.5, 0]]), 6), (tmp_path / "a.csv", 4)):
        with pytest.raises(BadData, match=f"row {row}: the last row starts with"):
            rowcall.predict(model_of(total), path)
    for more in ([["Total Recall", 4.5, 0]], [["average", 1, 1]] * 2):
        assert len(rowcall.predict(model_of(total), save([*ROWS, *more]))) == 3 + len(more)


@pytest.mark.parametrize(
    ("cell", "pattern", "replacement"),
    [
        ("#REF!", r"<(/?)(\w+)( xmlns(?==))?", lambda m: f"<{m[1]}s:{m[2]}" + " xmlns:s" * bool(m[3])),
        ("#REF!", r' r="\w+"', ""),
        ("#REF!", '"', "'"),
        ("=1+1", r"><f>1\+1</f><v ?(/>|></v>)", ' t="str"><f>1+1</f>'),
        ("=1+1", r"<v ?(/>|></v>)", "<v>0</v>"),
    ],
)
def test_a_failed_cell_is_found_however_the_xml_is_spelled(cell, pattern, replacement, save):
    path = rewritten(save([["a", "b"], [1, 2], [cell]]), pattern, replacement)
    assert table(path)["a"].to_pylist() == ["1", cell]


def rewritten(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    members[sheet], count = re.subn(pattern, replacement, members[sheet := "xl/worksheets/sheet1.xml"])
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    assert count
    return path


@pytest.mark.parametrize("long", [2**53 + 1, -1234567890123456789, 12345678901234567890123])
@pytest.mark.parametrize("other", [1, 1.5])
def test_a_long_integer_keeps_every_digit_that_is_stored(long, other, save):
    path = rewritten(save([["id"], [77], [other]]), "<v>77</v>", f"<v>{long}</v>")
    assert list(map(str, table(path)["id"].to_pylist())) == [str(long), str(other)]


def test_an_opendocument_sheet(tmp_path):
    spaces = " ".join(
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")
    )
    spaces += ' xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"'
    number, cell = (
        'office:value-type="float" office:value=',
        "<table:table-cell {}>{}</table:table-cell>".format,
    )
    error = 'office:value-type="string" office:string-value="" calcext:value-type="error"'
    rows = [
        cell(f'{number}"1.5" table:number-rows-spanned="2"', "") + cell(f'{number}"{2**53 + 1}"', ""),
        "<table:covered-table-cell/>" + cell(f'table:formula="of:=1/0" {error}', "<text:p>#DIV/0!</text:p>"),
        cell('table:formula="of:=T(1)"', "<text:p/>") + cell('table:formula="of:=1+1"', ""),
    ]
    sheet = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><table:table table:name="S">{sheet}</table:table>'
            "</office:document-content>",
        )
    (batch,) = DataSet(path, header_row=0).batches()
    assert batch.columns.to_pydict() == {"0": [1.5, 1.5, None], "1": [str(2**53 + 1), "#DIV/0!", "=1+1"]}
    assert list(batch.problems) == [2]


def test_a_cell_merged_down_is_the_value_of_each_row(save):
    path = save([ROWS[0], ["ann", 1, 2], [None, 3, 4], ["bob", 5, None]], ["A2:A3", "B4:C4"])
    assert table(path).to_pydict() == {"name": ["ann", "ann", "bob"], "a": [1, 3, 5], "b": [2, 4, None]}


def test_the_sheet_is_named_unless_only_one_can_be_meant(save):
    assert table(save([], Data=ROWS, Lists=[["x"]], hidden=["Lists"])).to_pydict() == EXPECTED
    path = save([["Read me"]], **{"Test set": ROWS})
    with pytest.raises(InvalidInput, match=r"several sheets, 'Sheet', 'Test set'.*sheet="):
        table(path)
    with pytest.raises(InvalidInput, match="no sheet 'Train', only 'Sheet', 'Test set'"):
        table(path, sheet="Train")
    assert table(path, sheet="test set").to_pydict() == EXPECTED


def test_what_is_too_large_or_damaged_is_refused(save, monkeypatch):
    with pytest.raises(BadData, match="empty"):
        table(save([]))
    book = openpyxl.load_workbook(path := save(ROWS))
    book.active["XFD1048576"] = "stray"
    book.save(path)
    with pytest.raises(BadData, match="Cell limit"):
        table(path)
    monkeypatch.setattr("rowcall.data.formats.workbook.cells.MOST_CELLS", 11)
    with pytest.raises(BadData, match="at most 11 cells, got values as far as row 4 and column 3"):
        table(save(ROWS))
    monkeypatch.setattr("rowcall.data.formats.workbook.cells.MOST_BYTES", 1 << 20)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding", bytes(2 << 20))
    with pytest.raises(BadData, match="at most 1 MiB unpacked"):
        table(path)
    for content in (path.read_bytes()[:-30], b"a,b\n1,2\n", b""):
        path.write_bytes(content)
        with pytest.raises(BadData, match=r"book\.xlsx cannot be read"):
            table(path)
