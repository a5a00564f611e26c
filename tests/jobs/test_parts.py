"""A folder of parts, and resuming it."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv, fs

import rowcall
from rowcall import InvalidInput, ModelError, RowcallError
from rowcall.data.files import find_files
from rowcall.jobs.parts import folder, shares
from tests.jobs.harness import COMMAND, command, model_of
from tests.server.repositories import Bucket

ROWS = 2000
FIRST = 1000.0  # above any row that is made up to check a model
TABLE = pa.table({"id": [f"row {n}" for n in range(ROWS)], "x": FIRST + np.arange(ROWS)})
WRITERS = {
    "in.csv": csv.write_csv,
    "in.parquet": pq.write_table,
    "in.jsonl": lambda table, path: Path(path).write_text("\n".join(map(json.dumps, table.to_pylist()))),
}


class Doubler:
    """Notes the rows that it is given, and fails from the row `fails_from` on."""

    def __init__(self, fails_from=ROWS, fingerprint="doubler", factor=2):
        def double(x):
            if x.max() >= FIRST + fails_from:
                raise ValueError("a failure")
            self.seen.update((x[x >= FIRST] - FIRST).astype(int).tolist())
            return factor * x

        self.seen, self.model = set(), model_of(double, takes=(None,), independence="independent")
        self.model.fingerprint = fingerprint


def predict(doubler=None, data="in.csv", **options):
    return rowcall.predict((doubler or Doubler()).model, data, **{"to": "out/"} | options)


def stop_early(data="in.csv", fingerprint="doubler", **options):
    with pytest.raises(ModelError):
        predict(Doubler(ROWS * 89 // 100, fingerprint), data, **options)


def assert_complete(folder="out"):
    success, *parts = sorted(os.listdir(folder))
    assert (success, parts) == ("_SUCCESS", [f"part-{n:08}.parquet" for n in range(len(parts))])
    result = pq.read_table(folder)
    assert result["id"].to_pylist() == TABLE["id"].to_pylist()
    np.testing.assert_array_equal(result["y"], 2 * TABLE["x"].to_numpy())
    return parts


@pytest.fixture(autouse=True)
def small_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shares, "_LEAST_BYTES", 1)
    csv.write_csv(TABLE, "in.csv")


@pytest.mark.parametrize("data", WRITERS)
def test_one_file_becomes_parts_in_order_and_a_job_stopped_at_89_percent_redoes_little(data):
    WRITERS[data](TABLE, data)
    stop_early(data)
    with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
        pq.read_table("out")
    again, steps = Doubler(), []
    assert predict(again, data, resume=True, progress=lambda *step: steps.append(step)) == (ROWS, 0)
    assert len(assert_complete()) == 32
    assert min(again.seen) > 0.85 * ROWS
    assert steps == sorted(steps) and steps[-1] == (len(again.seen), 1)


def test_uneven_row_groups_and_files_give_even_parts(monkeypatch):
    monkeypatch.setattr("rowcall.data.formats.parquet_arrow.BATCH_BYTES", 4)  # a share for each row group
    os.mkdir("in")
    pq.write_table(TABLE[:1900], "in/1.parquet", row_group_size=1700)
    pq.write_table(TABLE[:0], "in/2.parquet")
    pq.write_table(TABLE[1900:], "in/3.parquet")
    stop_early("in")
    assert predict(data="in", resume=True) == (ROWS, 0)
    assert max(pq.read_metadata(f"out/{part}").num_rows for part in assert_complete()) <= ROWS / 16


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 0)])
@pytest.mark.parametrize("name", ["part-00000020.parquet", ".part-00000020.done"])
def test_a_part_that_was_lost_is_made_again(damage, name):
    stop_early()
    damage(f"out/{name}")
    predict(again := Doubler(), resume=True)
    assert_complete()
    assert min(again.seen) == ROWS * 20 // 32


def test_the_counts_cover_the_parts_that_were_kept(caplog):
    Path("in.csv").write_text(Path("in.csv").read_text().replace('"row 5",1005', '"=5",oops'))

    def interrupt(rows, done):
        if done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict(to="out.csv/", on_error="keep", progress=interrupt)
    assert predict(again := Doubler(), to="out.csv/", on_error="keep", resume=True) == (ROWS, 1)
    assert min(again.seen) > 5 and "does not run them: 1." in caplog.text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"doubler": Doubler(fingerprint="other")}, "the model has another fingerprint"),
        (lambda: {"keep": ["x"]}, r"keep= was not given and is now \['x'\]"),
        (lambda: {"on_error": "keep"}, "on_error= was 'stop' and is now 'keep'"),
        (lambda: {"decimal": ",", "missing_as_nan": True}, "decimal= was not.*; missing_as_nan= was not"),
        (lambda: csv.write_csv(TABLE[::-1], "in.csv") or os.utime("in.csv", (1, 1)), r"in\.csv was modified"),
        (lambda: {"data": shutil.copy2("in.csv", "b.csv")}, r"in\.csv is gone; the input \S+b\.csv is new"),
        (lambda: Path("out/.job.json").write_text("{") and None, "does not say which job"),
        (lambda: Path("out/.job.json").write_text('{"version": 3}') and None, "expected format 2, got 3"),
    ],
)
def test_another_job_is_refused_by_what_changed_and_nothing_is_lost(change, named):
    stop_early()
    options, before = change() or {}, os.listdir("out")
    with pytest.raises(InvalidInput, match=f"^cannot resume out: .*{named}"):
        predict(resume=True, **options)
    assert os.listdir("out") == before


def test_a_folder_of_files_that_are_one_row_each():
    def sizes(audio):
        if not os.path.exists("mended") and max(map(len, audio)) > 60:
            raise ValueError("a failure")
        return np.array(list(map(len, audio)))

    os.mkdir("in")
    for size in range(1, 71):
        Path(f"in/{size}.wav").write_bytes(b"." * size)
    model = rowcall.load(sizes, example={"audio": [b"a"]}, independence="independent")
    with pytest.raises(ModelError):
        rowcall.predict(model, "in", to="out/")
    Path("mended").touch()
    assert rowcall.predict(model, "in", to="out/", resume=True) == (70, 0)
    assert pq.read_table("out")["output"].to_pylist() == list(range(1, 71))
    Path("in/40.wav").write_bytes(b"")
    with pytest.raises(InvalidInput, match=r"40\.wav was modified"):
        rowcall.predict(model, "in", to="out/", resume=True)


def test_the_order_of_the_inputs_counts():
    data = ["in.csv", shutil.copy("in.csv", "b.csv")]
    stop_early(data)
    with pytest.raises(InvalidInput, match="another order"):
        predict(data=data[::-1], resume=True)


@pytest.mark.parametrize("later", [None, "gained in a later release"])
def test_a_model_without_a_fingerprint_is_known_by_its_answers(later, caplog):
    stop_early(fingerprint=None)
    with pytest.raises(InvalidInput, match="the model gives other answers"):
        predict(Doubler(fingerprint=later, factor=2.000001), resume=True)
    predict(Doubler(fingerprint=later), resume=True)
    assert_complete()
    assert "has no fingerprint" in caplog.text


def test_other_rows_are_not_blamed_on_the_model():
    stop_early(fingerprint=None)
    header, _, *rest = Path("in.csv").read_text().splitlines(keepends=True)
    Path("in.csv").write_text("".join([header, *rest]))
    with pytest.raises(InvalidInput, match=r"out: the input \S+ was modified\. Undo"):
        predict(Doubler(fingerprint=None), resume=True)


def test_resume_may_always_be_given_and_without_it_a_job_starts_afresh():
    stop_early(resume=True)
    predict(afresh := Doubler())
    assert len(afresh.seen) == ROWS
    assert predict(idle := Doubler(), to=Path("out"), resume=True) == (ROWS, 0)
    assert not idle.seen and assert_complete()
    with pytest.raises(InvalidInput, match="keep="):
        predict(resume=True, keep=[])
    with pytest.raises(InvalidInput, match="new or empty folder"):
        predict()
    os.remove("out/part-00000003.parquet")
    with pytest.raises(RowcallError, match="lacks 1 of its 32 parts"):
        predict(resume=True)


def test_another_job_does_not_delete_the_finished_parts():
    stop_early()
    before = os.listdir("out")
    for options in ({"keep": []}, {"doubler": Doubler(fingerprint="other")}, {"data": TABLE}):
        with pytest.raises(InvalidInput, match="finished parts of another job"):
            predict(**options)
    assert os.listdir("out") == before


def test_a_complete_folder_that_cannot_be_listed_once_is_not_taken_for_empty(monkeypatch):
    class Flaky(fs.LocalFileSystem):
        def get_file_info(self, wanted):
            if isinstance(wanted, fs.FileSelector) and failures:
                raise failures.pop()
            return super().get_file_info(wanted)

    predict()
    failures = [OSError("try again later")]
    monkeypatch.setattr(folder, "locate", lambda name: (Flaky(), os.path.abspath(name)))
    with pytest.raises(RowcallError, match="try again later"):
        predict(Doubler(factor=3))
    assert_complete()


def test_a_folder_in_a_bucket_whose_uri_has_options():
    with Bucket() as bucket:
        assert predict(data=TABLE, to=bucket.uri("out/")) == (ROWS, 0)
        filesystem, path = fs.FileSystem.from_uri(bucket.uri("out"))
        assert pq.read_table(path, filesystem=filesystem)["id"].equals(TABLE["id"])
        with pytest.raises(InvalidInput, match="new or empty folder"):
            predict(data=TABLE, to=bucket.uri("out/"))


def test_the_keys_in_a_uri_are_never_shown(caplog):
    caplog.set_level("INFO", "rowcall")
    with Bucket() as bucket:
        bucket.put("in.csv", b"x,y\n1,2\nnone,2\n")
        data, model = bucket.uri("in.csv"), Doubler().model
        shown = [
            predict(data=data, to=to, on_error="keep", inputs="x") for to in ("o.csv", bucket.uri("out/"))
        ]
        rowcall.evaluate(model, [data], label="y", task="regression", on_error="keep", report="report.html")
        for wrong in ({"data": bucket.uri("absent.csv")}, {"data": data, "to": bucket.uri("out/")}):
            with pytest.raises(InvalidInput) as error:
                predict(**wrong)
            shown.append(error.value)
    text = f"{shown}{caplog.text}{Path('o.csv').read_text()}{Path('report.html').read_text()}"
    assert "s3://models/in.csv" in Path("o.csv").read_text() and "s3://models/out" in caplog.text
    assert ":hidden" not in text


def test_other_rows_of_the_same_size_and_time_are_noticed():
    os.utime("in.csv", (1, 1))
    stop_early()
    Path("in.csv").write_text(Path("in.csv").read_text().replace("2999", "2998"))
    os.utime("in.csv", (1, 1))
    with pytest.raises(InvalidInput, match="was modified"):
        predict(resume=True)


def test_a_change_in_the_middle_of_a_large_file_is_noticed():
    with open("large.csv", "wb") as large:
        large.truncate(300 << 20)
        (file,) = find_files("large.csv", None)
        before = file.digest()
        os.pwrite(large.fileno(), b"1", 123_456_789)
    assert file.digest() != before


def test_a_file_that_a_column_names_is_compared():
    def write(text):
        Path("a.txt").write_text(text)
        os.utime("a.txt", (1, 1))

    model = rowcall.load(lambda file: np.array(list(map(len, file))), example={"file": [b"a", b"bc"]})
    Path("paths.csv").write_text("path\na.txt\ngone.txt\nhttp://x\n")
    job = partial(
        rowcall.predict, model, "paths.csv", to="out/", path_column="path", on_error="keep", resume=True
    )
    write("one")
    assert job() == job() == (3, 2)
    write("two")
    with pytest.raises(InvalidInput, match="a file that path_column= names has changed"):
        job()


@pytest.mark.parametrize("resume", [False, True])
def test_parts_that_are_written_again_are_as_private_as_before(resume):
    stop_early()
    for part in Path("out").glob("part-*"):
        part.chmod(0o600)
    os.remove("out/.part-00000001.done")
    predict(resume=resume)
    assert {os.stat(f"out/{name}").st_mode & 0o777 for name in assert_complete()} == {0o600}


def test_parts_are_synced_and_a_short_one_is_not_called_complete(monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    predict()
    assert os.name != "posix" or {path.stat().st_ino for path in Path("out").iterdir()} <= synced
    os.truncate("out/part-00000003.parquet", 0)
    with pytest.raises(RowcallError, match=r"00003\.parquet was written with"):
        predict(resume=True)


def test_a_job_in_format_1_goes_on_skipping_blank_rows():
    stop_early()
    lines = Path("in.csv").read_text().splitlines(keepends=True)
    Path("in.csv").write_text("".join([*lines[:5], ",\n", *lines[5:]]))
    manifest, stat = json.loads(Path("out/.job.json").read_text()), os.stat("in.csv")
    manifest["inputs"][0] |= {"size": stat.st_size, "modified": stat.st_mtime_ns, "digest": None}
    Path("out/.job.json").write_text(json.dumps(manifest | {"version": 1}))
    assert predict(resume=True) == (ROWS, 0)
    assert_complete()


def test_a_job_stops_writing_once_another_has_taken_over():
    def take_over(rows, done):
        if not os.path.exists("out/_SUCCESS"):
            predict()

    with pytest.raises(RowcallError):
        predict(Doubler(factor=3), progress=take_over)
    assert_complete()


def test_a_job_that_has_lost_its_token_puts_no_part_in_place():
    def remove_token(rows, done):
        for token in Path("out").glob(".run-*"):
            token.unlink()

    with pytest.raises(RowcallError, match="another job has taken over out"):
        predict(progress=remove_token)
    assert not list(Path("out").glob("part-*"))


def test_what_cannot_be_resumed():
    with pytest.raises(InvalidInput, match=r"expected a folder of parts to write, as in to='out\.csv/'"):
        predict(to="out.csv", resume=True)
    with pytest.raises(InvalidInput, match="expected a folder of parts"):
        predict(to=None, resume=True)
    with pytest.raises(InvalidInput, match="resume=: expected files"):
        predict(data=TABLE, resume=True)
    assert predict(data=TABLE) == (ROWS, 0)
    assert len(assert_complete()) == 1


@pytest.mark.parametrize(("version", "parts"), [(1, 3), (2, 2)])
def test_a_folder_in_each_format_is_resumed(version, parts, tmp_path):
    shutil.copytree(Path(__file__).parent / f"unfinished_v{version}", ".", dirs_exist_ok=True)
    os.utime("rows.csv", ns=(0, 1_700_000_000 * 10**9))
    manifest = Path("out.csv/.job.json")
    manifest.write_text(manifest.read_text().replace("/data", tmp_path.as_posix()))
    assert predict(again := Doubler(), "rows.csv", to="out.csv/", keep=["x"], resume=True) == (6, 0)
    assert again.seen == set(range(6 - 6 // parts, 6))
    tables = [csv.read_csv(f"out.csv/part-{n:08}.csv") for n in range(parts)]
    assert pa.concat_tables(tables)["y"].to_pylist() == [2 * (FIRST + n) for n in range(6)]


MODEL = """
import os, threading
import numpy as np

def double(x):
    if x.max() >= float(os.environ.get("HANG_FROM", "inf")):
        os.write(1, b"stuck\\n")
        threading.Event().wait()
    with open("computed", "ab", buffering=0) as file:
        file.write(x.tobytes())
    return {"y": 2 * x}

double.example = np.array([1.0, 2.0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_command_that_was_killed():
    values = FIRST + np.arange(100_000.0)
    csv.write_csv(pa.table({"x": values, "note": ["a\nb" * 6] * len(values)}), "in.csv")
    Path("m.py").write_text(MODEL)
    arguments = ["predict", "m.py:double", "in.csv", "-o", "out/"]
    hangs = os.environ | {"HANG_FROM": str(FIRST + 89_000)}
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, env=hangs) as process:
        try:
            assert process.stdout.readline().startswith(b"stuck")
        finally:
            process.kill()
    Path("m.py").write_text(MODEL + "# edited")
    refusal = command(*arguments, "--resume", "--keep", "x", status=2).stderr
    assert "the model's code has changed; --keep was not given" in refusal
    Path("m.py").write_text(MODEL)
    os.remove("computed")
    assert "keeping 28 of 32 parts, with 87,500 rows" in command(*arguments, "--resume").stderr
    np.testing.assert_array_equal(pq.read_table("out")["y"], 2 * values)
    assert len(np.unique(np.fromfile("computed"))) < 12_600
    assert len(os.listdir("out")) == 33
