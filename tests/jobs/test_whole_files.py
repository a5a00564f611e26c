"""Folders of images and sounds, columns of paths, and Hugging Face's columns of files."""

import inspect
import json
import os

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowcall
from rowcall.data import path_column
from rowcall.data.batch import BATCH_BYTES
from rowcall.data.dataset import DataSet
from rowcall.errors import BadData, InvalidInput
from tests.jobs.harness import command


def says(image):
    if b"broken" in image:
        raise InvalidInput("expected an image")
    return {"label": [data.decode() for data in image]}


says.example = {"image": [b"cat"]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


SAYS = inspect.getsource(says) + f"says.example = {says.example}"
PHOTOS = {"p/cat/2.jpg": "cat", "p/cat/10.JPEG": "cat", "p/cat/_DSC1.JPG": "dog", "p/dog/é 1.png": "dog"}
LITTER = ["p/.DS_Store", "p/cat/._2.jpg", "p/cat/Thumbs.db", "p/__MACOSX/cat/._2.jpg", "p/labels.csv"]


def test_each_image_is_a_row_with_its_path_and_folder(folder, caplog):
    folder(PHOTOS | dict.fromkeys(LITTER, "a,b\n1,2\n"))
    assert rowcall.predict(says, "p/").to_pylist() == [
        {"path": path, "folder": path.split("/")[1], "label": label} for path, label in PHOTOS.items()
    ]
    assert "skipping 'labels.csv'" in caplog.text
    assert rowcall.evaluate(says, "p", label="folder", metrics=["accuracy"]).metrics["accuracy"] == 0.75
    assert rowcall.predict(says, ["p/dog/*", "p/cat/2.jpg"])["folder"].to_pylist() == ["dog", "cat"]


def test_a_bad_file_fails_alone_and_is_named(folder, monkeypatch):
    monkeypatch.setattr(path_column, "MAX_FILE_BYTES", 10)
    folder({f"p/{n}.jpg": "cat" for n in range(40)} | {"p/7.jpg": "broken", "p/35.jpg": "x" * 11})
    os.mkfifo("p/40.jpg")
    with pytest.raises(BadData, match=r"^p/7\.jpg: expected an image"):
        rowcall.predict(says, "p")
    rows = rowcall.predict(says, "p", on_error="keep").to_pylist()
    assert [row["path"] for row in rows if row["label"] != "cat"] == [f"p/{n}.jpg" for n in (7, 35, 40)]
    assert rows[35]["error"].startswith("p/35.jpg: expected a file of at most")


def test_a_folder_of_tables_is_read_as_before(folder):
    folder({"t/1.csv": "image\ncat\n", "t/_plot.png": "dog"})
    assert rowcall.predict(says, "t")["label"].to_pylist() == ["cat"]


def test_the_format_chooses_among_kinds(folder):
    folder({"m/a.jpg": "picture", "m/b.WAV": "sound", "m/c.txt": "text", "m/d": ""})
    with pytest.raises(InvalidInput, match="both images and audio"):
        rowcall.predict(says, "m")
    assert rowcall.predict(says, "m", format="audio")["label"].to_pylist() == ["sound"]
    count = rowcall.load(lambda text: [len(each) for each in text], example={"text": ["a"]})
    assert rowcall.predict(count, "m", format="files")["output"].to_pylist() == [7, 5, 4, 0]


@pytest.mark.parametrize("column", ["image", "file name"])
def test_a_column_of_paths_starts_from_its_table(folder, column, tmp_path):
    paths = ["cat/2.jpg", str(tmp_path / "p/dog/é 1.png"), "gone.jpg", "", "file:///p/cat/2.jpg", "cat"]
    folder(PHOTOS | {"says.py": SAYS})
    pd.DataFrame({column: paths, "id": range(6)}).to_csv("p/labels.csv", index=False)
    command(
        "predict", "says.py:says", "p/labels.csv", "--path-column", column, "--on-error=keep", "-o", "o.jsonl"
    )
    rows = list(map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines()))
    assert list(rows[0]) == [column, "id", "label", "error"]
    assert [row["label"] for row in rows] == ["cat", "dog", None, None, None, None]
    assert rows[2]["error"].startswith(f"p/labels.csv, row 4: column {column!r}: there is no file")
    frame = pd.DataFrame({column: ["p/cat/2.jpg"]})
    assert rowcall.predict(says, frame, path_column=column, inputs=column)["label"].tolist() == ["cat"]


def test_large_files_come_in_batches_of_bounded_size(folder):
    folder({f"p/{n}.jpg": "x" * (BATCH_BYTES // 2) for n in range(6)})
    table = pa.table({"name": [f"p/{n}.jpg" for n in range(6)]})
    for dataset in (DataSet("p"), DataSet(table, path_column="name")):
        batches = list(dataset.batches())
        assert list(map(len, batches)) == [2, 2, 2]
        assert [batch.done for batch in batches] == pytest.approx([1 / 3, 2 / 3, 1])


def test_hugging_faces_column_feeds_its_bytes_and_keeps_its_path(tmp_path):
    files = [{"bytes": b"cat", "path": "1.jpg"}, {"bytes": None, "path": "2.jpg"}, None]
    pq.write_table(pa.table({"img": files, "caption": ["a", "b", "c"]}), tmp_path / "in.parquet")
    result = rowcall.predict(says, tmp_path / "in.parquet", on_error="keep")
    assert result["label"].to_pylist() == ["cat", None, None]
    assert result["img"].to_pylist() == [{"path": "1.jpg"}, {"path": "2.jpg"}, None]
    asked = rowcall.predict(says, tmp_path / "in.parquet", on_error="keep", keep="img")
    assert asked["img"].to_pylist() == files
    (tmp_path / "2.jpg").write_bytes(b"dog")
    named = rowcall.predict(says, tmp_path / "in.parquet", on_error="keep", path_column="img")
    assert named["label"].to_pylist() == ["cat", "dog", None]
