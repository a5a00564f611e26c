"""Files and models that could give a wrong answer without a word."""

import datetime
import decimal
import json
import os
import random
import re
import subprocess
from contextlib import nullcontext, suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.ensemble import IsolationForest
from sklearn.metrics import accuracy_score
from sklearn.neighbors import KNeighborsClassifier

import rowcall
from rowcall import InvalidInput, ModelError, Signature, TensorSpec
from rowcall.data.batch import Batch
from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.formats import csv
from rowcall.data.output.writer import OutputWriter
from rowcall.errors import BadData
from rowcall.text import printable
from tests.graphs import save, times
from tests.jobs.harness import COMMAND, model_of

SEEDS = range(6)


@pytest.fixture(scope="module")
def echo():
    return model_of(lambda x: x, (None,), independence="independent")


@pytest.fixture(scope="module")
def lengths():
    signature = Signature([TensorSpec("text", str, [None])], [TensorSpec("y", int, [None])])
    return rowcall.load(
        lambda text: np.array([len(t) for t in text]), signature=signature, independence="independent"
    )


def predicted(model, data, folder, **options):
    rowcall.predict(model, data, to=folder / "out.parquet", **options)
    return pq.read_table(folder / "out.parquet")


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Iceberg", "metadata/00001-5f2c-4b.gz.metadata.json"),
        ("Paimon", "snapshot/snapshot-1"),
    ],
)
def test_a_lakehouse_table_is_refused_however_it_is_reached(kind, log, echo, tmp_path):
    table = tmp_path / "lake" / "t"
    file = table / "data" / "day=1" / "a.parquet"
    for path in (file, table / log):
        path.parent.mkdir(parents=True)
    pq.write_table(pa.table({"x": [1.0]}), file)
    (table / log).write_text("{}")
    for location in (table, table.parent, file.parent, table / "**/*.parquet", table.as_uri(), file):
        with pytest.raises(InvalidInput, match=f"{kind} table"):
            predicted(echo, location, tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
def test_int96_timestamps_pass_through_unchanged(seed, echo, tmp_path):
    unit, span = ("ns", (-(2**62), 2**62)) if seed % 2 else ("us", (-62 * 10**15, 253 * 10**15))
    ticks = np.random.default_rng(seed).integers(*span, 20).tolist()
    dates = pa.array([*ticks[1:], None], pa.timestamp(unit))
    table = pa.table({"x": [1.0] * 20, "at": dates, "in": pa.ListArray.from_arrays(range(21), dates)})
    pq.write_table(
        table, tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=seed > 2
    )
    written = predicted(echo, tmp_path / "in.parquet", tmp_path)
    assert written["at"].combine_chunks() == written["in"].combine_chunks().flatten() == dates


def test_values_that_no_type_holds_are_refused_or_kept_as_text(echo, tmp_path):
    table = pa.table({"x": [1.0], "fine": pa.array([1], "timestamp[ns]"), "far": [datetime.datetime.max]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    with pytest.raises(BadData, match="'far'"):
        predicted(echo, tmp_path / "a.parquet", tmp_path)
    assert predicted(echo, tmp_path / "a.parquet", tmp_path, keep="fine")["fine"] == table["fine"]
    with pytest.raises(InvalidInput, match="too far off"):
        rowcall.predict(echo, {"x": [1.0], "at": pa.array([2**62], "timestamp[us]")}, to=tmp_path / "o.csv")
    files, exact = [tmp_path / "a.parquet", tmp_path / "b.parquet"], "0.12345678901234567890123"
    for file, price in zip(files, (decimal.Decimal(exact), 0.5), strict=True):
        pq.write_table(pa.table({"x": [1.0], "price": [price]}), file)
    assert predicted(echo, files, tmp_path)["price"].to_pylist() == [exact, "0.5"]
    (tmp_path / "in.jsonl").write_text('{"x": 1, "mixed": [1.5, true]}\n')
    assert predicted(echo, tmp_path / "in.jsonl", tmp_path)["mixed"].to_pylist() == ["[1.5, true]"]


@pytest.mark.parametrize("wrong", [b"{", b"[]", b"null", b'{"index_columns": 3}', b"\xff"])
def test_wrong_metadata_changes_nothing(wrong, echo, tmp_path):
    field = pa.field("x", pa.float64(), metadata={"rowcall.mark": wrong, "rowcall.holds": wrong})
    table = pa.table([pa.array([2.0])], pa.schema([field], metadata={"pandas": wrong}))
    pq.write_table(table, tmp_path / "in.parquet")
    assert predicted(echo, tmp_path / "in.parquet", tmp_path)["y"].to_pylist() == [2]


@pytest.mark.parametrize("wrong", [b"\x80\x00", b"\x8c\x01", b"\xc8\x01", b"\x99\x01"])  # 0, 70, 100, -77
def test_a_wrong_row_count_in_a_footer_gives_every_row_or_an_error(wrong, echo, tmp_path):
    path, table = tmp_path / "in.parquet", pa.table({"x": np.arange(77.0)})
    pq.write_table(table, path)
    good = path.read_bytes()
    # 77 as a 64-bit field in Thrift: the counts of the file, the column and the row group.
    places = [found.start() + 1 for found in re.finditer(b"\x16\x9a\x01", good)]
    assert len(places) == 3
    for place in places:
        path.write_bytes(good[:place] + wrong + good[place + 2 :])
        with nullcontext() if place == places[0] else suppress(BadData):
            assert predicted(echo, path, tmp_path)["y"] == table["x"]


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("value", ["a", [1.5]])
def test_a_bad_column_chunk_is_an_error_and_not_a_crash(value, rows, tmp_path):
    """Each column's record in the footer gets a histogram of levels that is too long."""
    pq.write_table(pa.table({"x": [value] * 2}), path := tmp_path / "in.parquet", write_statistics=True)
    good = path.read_bytes()
    length = int.from_bytes(good[-8:-4], "little")
    footer = good[-8 - length : -8]
    if not rows:
        footer = footer.replace(b"\x16\x04", b"\x16\x00")
    bad, changed = re.subn(b"\x19\x26\x00\x04\x00|\x19\x46\x00{3}\x04\x00", b"\x19\x56\0\0\0\0\0\0", footer)
    assert changed
    path.write_bytes(good[: -8 - length] + bad + len(bad).to_bytes(4, "little") + b"PAR1")
    model = rowcall.load(lambda x: np.ones(len(x)), example=[value])
    with pytest.raises(BadData, match=r"in\.parquet.*histogram"):
        rowcall.predict(model, path)


def test_full_width_digits_are_numbers(echo, tmp_path):
    cell = "".join(chr(ord(c) + 0xFEE0) for c in "-12.5")
    (tmp_path / "in.csv").write_text(f"x,id\n{cell},a\n3,b\n", encoding="utf-8")
    assert predicted(echo, tmp_path / "in.csv", tmp_path)["y"].to_pylist() == [-12.5, 3]


@pytest.mark.parametrize("shape", ["(-3,)", "(10000000000000,)", "((3,)", "'3'", "(2,)"])
def test_a_wrong_npy_header_is_refused(shape, echo, tmp_path):
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header + bytes(24))
    with pytest.raises(BadData, match="8 bytes after" if shape == "(2,)" else "cannot be read as npy"):
        predicted(echo, tmp_path / "a.npy", tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_corpus_loses_no_line(seed, lengths, tmp_path):
    rng, path = random.Random(seed), tmp_path / "in.txt"
    lines = [" ".join(rng.choices(["fine", "film,", "left", 'a "b"'], k=3)) for _ in range(seed + 1)]
    path.write_text("\n".join(lines) + "\n")
    with pytest.raises(InvalidInput, match="header_row="):
        predicted(lengths, path, tmp_path)
    written = predicted(lengths, path, tmp_path, header_row=0, delimiter="tab", quotes=False)
    assert written["y"].to_pylist() == list(map(len, lines))


@pytest.mark.parametrize("text", ["text\nabc\n", "review\tstars\nabc\t5\n"])
def test_a_txt_file_with_a_plain_header_is_read(text, lengths, tmp_path):
    (tmp_path / "in.txt").write_text(text)
    assert predicted(lengths, tmp_path / "in.txt", tmp_path)["y"].to_pylist() == [3]


@pytest.mark.parametrize("value", [{"bytes": b"a"}, [{"a": 1}], datetime.date.min, 1.5])
def test_a_column_of_the_inputs_name_is_never_passed_over(value, lengths, tmp_path):
    with pytest.raises(InvalidInput, match="cannot feed the column 'text'"):
        predicted(lengths, {"text": [value], "label": ["cat"]}, tmp_path)


def test_a_graph_whose_second_axis_is_the_batch_needs_a_declaration(tmp_path, caplog):
    model = model_of(lambda x: -x, (None, None), (None, None))
    model.traits = rowcall.Traits(batch_axis_warning="axis 1 of 'x' is called 'batch'")
    with pytest.raises(InvalidInput, match=r"'batch'.*independence="):
        predicted(model, {"x": [[1.0]]}, tmp_path)
    model.independence = "independent"
    assert predicted(model, {"x": [[1.0]]}, tmp_path)["y"].to_pylist() == [[-1]]
    assert "'batch'" in caplog.text


@pytest.mark.parametrize("seed", SEEDS)
def test_numbered_columns_out_of_order_are_refused_unless_listed(seed):
    names = [f"pixel_{i}" for i in range(12)]
    shuffled = random.Random(seed).sample(names, 12) if seed else sorted(names)
    signature = Signature([TensorSpec("x", float, [None, 12])], [TensorSpec("y", float, [None])])
    for order, inputs, refused in [
        (shuffled, None, 1),
        (shuffled, "pixel*", 1),
        (shuffled, shuffled, 0),
        (shuffled, f"{shuffled[0]}:{shuffled[-1]}", 0),
        (names, None, 0),
    ]:
        with pytest.raises(InvalidInput, match="comes before") if refused else nullcontext():
            ColumnMap(pa.schema((name, "double") for name in order), signature, inputs=inputs)


def test_a_suggested_mapping_works_and_has_no_id_or_label():
    rng, suggested = random.Random(0), 0
    kinds = [pa.float64()] * 6 + [pa.string(), pa.list_(pa.float64(), 3), pa.date32()]
    for _ in range(300):
        names = rng.sample(["id", "label", "a,b", "c:d", *(f"f{i}" for i in range(14))], rng.randint(1, 18))
        schema = pa.schema((name, rng.choice(kinds)) for name in names)
        spec = TensorSpec("x", rng.choice([float, float, str]), [None, rng.choice([1, 2, 3, 5, 13])])
        signature, message = Signature([spec], [TensorSpec("y", float, [None])]), ""
        try:
            ColumnMap(schema, signature)
        except InvalidInput as error:
            message = str(error)
        if (hint := re.search(r"as in inputs=\{'x': '(.*?)'\}", message)) and hint[1] != "COLUMNS":
            assert not {"id", "label"} & set(ColumnMap(schema, signature, inputs=hint[1]).inputs["x"])
            suggested += 1
    assert suggested > 50


@pytest.mark.parametrize("seed", SEEDS)
def test_blank_cells_are_fed_as_nan_on_request_and_nan_outputs_are_counted(seed, echo, tmp_path, caplog):
    cells = ["", *random.Random(seed).choices(["1.5", "", "NA", "2"], k=20)]
    path = tmp_path / "in.csv"
    path.write_text("x,id\n" + "".join(f"{cell},a\n" for cell in cells))
    with pytest.raises(BadData, match="missing_as_nan=True"):
        predicted(echo, path, tmp_path)
    expected = pd.read_csv(path)["x"]
    np.testing.assert_array_equal(predicted(echo, path, tmp_path, missing_as_nan=True)["y"], expected)
    assert f"NaN in an output: {expected.isna().sum()}." in caplog.text


@pytest.mark.parametrize("seed", SEEDS)
def test_guarded_cells_are_counted_and_the_guard_can_be_turned_off(seed, echo, tmp_path, caplog):
    notes = ["=1", *random.Random(seed).choices(["@a", "-1", "+44 20", "plain", "'b"], k=20)]
    data, path = {"x": [1.0] * 21, "note": notes}, tmp_path / "out.csv"
    rowcall.predict(echo, data, to=path)
    assert f"does not run them: {(pd.read_csv(path)['note'] != notes).sum()}." in caplog.text
    rowcall.predict(echo, data, to=path, escape_formulas=False)
    assert pd.read_csv(path)["note"].tolist() == notes


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize("declared", [(), (1,), (3,), (2, 2), (None,)])
def test_an_output_is_written_whatever_shape_it_declares(declared, suffix, tmp_path):
    batch, values = Batch(pa.record_batch({"id": [1, 2]})), np.array([[1.5, 2.5], [3.5, 4.5]])
    path, specs = tmp_path / f"out.{suffix}", [TensorSpec("y", float, (None, *declared))]
    with OutputWriter(path, batch.columns.schema, specs, inputs=()) as writer:
        writer.write(batch, [], {0: "bad", 1: "bad"})
        writer.write(batch, [(np.arange(2), {"y": values})])
    text = pq.read_table(path).to_pylist() if suffix == "parquet" else path.read_text()
    assert re.findall(r"\d\.5", str(text)) == ["1.5", "2.5", "3.5", "4.5"]


@pytest.mark.parametrize("gives", [(None,), (None, 1), (None, 2)])
def test_a_model_that_squeezes_its_output_answers_a_lone_row_and_many(gives, tmp_path):
    width = (*gives, 1)[1]

    class Squeezing(rowcall.Model):
        signature = Signature([TensorSpec("x", float, (None, 2))], [TensorSpec("y", float, gives)])
        traits = rowcall.Traits(loose_shapes=True)
        independence = "coupled"

        def run(self, inputs):
            return {"y": inputs["x"][:, :width].squeeze()}

    for rows in (1, 3):
        x = np.arange(2.0 * rows).reshape(rows, 2)
        written = predicted(Squeezing(), {"x": x}, tmp_path)["y"].to_pylist()
        assert written == x[:, :width].reshape(rows, *gives[1:]).tolist()


def test_csv_refuses_an_output_that_changes_its_length(tmp_path):
    batch, specs = Batch(pa.record_batch({"id": [1]})), [TensorSpec("y", float, (None, 2))]
    with OutputWriter(tmp_path / "out.csv", batch.columns.schema, specs, inputs=()) as writer:
        writer.write(batch, [(np.arange(1), {"y": np.ones((1, 2))})])
        with pytest.raises(ModelError, match="expected 2 values a row"):
            writer.write(batch, [(np.arange(1), {"y": np.ones((1, 3))})])


@pytest.mark.parametrize("before", [0, 40_000])
def test_the_limit_on_a_csv_row_is_named(before, echo, tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text("x,note\n" + "1,a\n" * before + "1," + "n" * (9 << 20) + "\n")
    assert len(predicted(echo, tmp_path / "in.csv", tmp_path, keep="")) == before + 1
    monkeypatch.setattr(csv, "LONGEST_ROW", 1 << 20)
    with pytest.raises(BadData, match=f"row {before + 2}: expected a row of at most 1 MiB"):
        predicted(echo, tmp_path / "in.csv", tmp_path)


def test_a_path_that_is_not_utf8_is_named(echo, tmp_path):
    good, bad = tmp_path / "a.csv", tmp_path / os.fsdecode(b"caf\xe9.csv")
    for path in (good, bad):
        path.write_text("x\n1\n")
    for data, to in ((bad, tmp_path / "o.csv"), (tmp_path, tmp_path / "o.csv"), (good, bad)):
        with pytest.raises(InvalidInput, match=r"caf\\xe9\.csv: expected a path in UTF-8"):
            rowcall.predict(echo, data, to=to)
    assert len(predicted(echo, tmp_path / "a*.csv", tmp_path)) == 1


def test_names_are_shown_as_typed_but_cannot_steer_a_terminal():
    names = ["山田\u3000太郎", "a\u200cb", "c\u00a0d"]
    model = model_of(lambda x: x, (None,), classes=names[:2])
    report = rowcall.evaluate(model, {"x": [0.2] * 3, "t": [names[0]] * 3, "g": names}, label="t", by="g")
    assert {row[0] for row in report.tables()[1].rows} == set(names)
    assert f"The positive class is '{names[1]}'." in report.notes
    assert printable("\x1b[2J\u202e\x9b\n") == r"\x1b[2J\u202e\x9b\n"


@pytest.mark.parametrize(("metric", "noticed"), [("ndcg@5", True), ("top2", True), ("top1", False)])
def test_a_ranking_metric_that_cannot_fail_gets_a_notice(metric, noticed, echo, caplog):
    report = rowcall.evaluate(echo, {"x": [0.2, 0.7], "t": [1, 0]}, label="t", metrics=[metric])
    assert ("ranks the 2 classes" in caplog.text) == ("ranks the 2 classes" in str(report.notes)) == noticed


def test_two_classes_of_one_name():
    model = model_of(lambda x: x, (None, 3), (None, 3), classes=["crane", "heron", "crane"])
    report = rowcall.evaluate(model, {"x": np.eye(3), "t": [0, 1, 0]}, label="t", metrics=["confusion"])
    assert report.classes == ("crane (0)", "heron", "crane (2)")
    assert report["confusion"] == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]
    with pytest.raises(BadData, match="several classes are called 'crane'"):
        rowcall.evaluate(model, {"x": np.eye(3), "t": model.classes}, label="t")


@pytest.mark.parametrize("names", [[0, 1], ["no", "yes"]])
def test_a_row_of_several_labels_is_right_if_all_are(names):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50, 2)), rng.choice(names, (50, 3))
    estimator = KNeighborsClassifier().fit(x, y)
    report = rowcall.evaluate(estimator, {"x": x, "t": y}, label="t")
    assert report.metrics == {"accuracy": (estimator.predict(x) == y).all(axis=1).mean()}
    with pytest.raises(InvalidInput, match="several labels a row"):
        rowcall.evaluate(estimator, {"x": x, "t": y}, label="t", metrics=["mcc"])


def test_an_outlier_detector_is_judged_on_minus_one_and_one():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50, 2)), rng.choice([-1, 1], 50)
    estimator = IsolationForest(n_estimators=3, random_state=0).fit(x)
    report = rowcall.evaluate(estimator, {"x": x, "t": y}, label="t")
    assert report["accuracy"] == accuracy_score(y, estimator.predict(x))
    assert rowcall.evaluate(estimator, {"x": x, "t": y}, label="t", classes="-1,1")["f1"] == report["f1"]


@pytest.mark.slow
@pytest.mark.parametrize("redirect", ["> /dev/full", ">&-"])
def test_a_standard_output_that_fails_gives_one_line(redirect, tmp_path):
    for arguments in (["cache", "stats", tmp_path], ["inspect", save(tmp_path, times(2))]):
        shell = ["sh", "-c", f'"$@" {redirect}', "sh", *COMMAND, *arguments]
        done = subprocess.run(shell, capture_output=True, text=True)
        assert done.returncode == 1
        assert re.fullmatch(r"rowcall: cannot write to standard output: .*\n", done.stderr)


@pytest.mark.slow
def test_a_name_that_the_terminal_cannot_encode_is_escaped(tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"x": [1, 2], "t": [2, 4.5], "city": "東京"}))
    arguments = ["evaluate", save(tmp_path, times(2)), tmp_path / "in.jsonl", "--label", "t", "--by", "city"]
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, env=environment, check=True)
    assert rb"\u6771\u4eac" in done.stdout


@pytest.mark.parametrize("values", [(1, 2), (-1, 1)])
def test_a_regressor_is_judged_on_its_own_two_label_values(values):
    from sklearn.linear_model import Ridge

    x = np.random.default_rng(0).normal(size=(40, 2))
    y = np.where(x[:, 0] > 0, *values)
    ridge = Ridge().fit(x, y)
    assert rowcall.evaluate(ridge, {"X": x, "y": y}, label="y")["r2"] == pytest.approx(ridge.score(x, y))
    assert rowcall.compare(ridge, ridge, x, label=y).b["r2"] == pytest.approx(ridge.score(x, y))
