import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rowcall
from rowcall.models.optimization_record import Record
from rowcall.optimizers import store as stored
from rowcall.optimizers.candidates.openvino import OpenVino
from tests.optimizers.harness import ROWS, WEIGHTS, OnnxHalfOnCpu, answer, linear, only_trial


def load(folder, example=ROWS, **bounds):
    return rowcall.load(linear(folder, "y"), optimize="fast", example=example, **bounds)


def test_a_result_is_found_again_without_rows(search, tmp_path):
    tried = search(OnnxHalfOnCpu())
    first, second = rowcall.optimize(linear(tmp_path, "y"), ROWS).model, load(tmp_path, None)
    assert len(tried) == 1 and second.traits.optimization == first.traits.optimization
    assert only_trial(second).status == "kept" and second.fingerprint == first.fingerprint


def test_a_rejection_is_stored_too(search, tmp_path):
    tried = search(OnnxHalfOnCpu())
    assert [only_trial(load(tmp_path, max_difference=0)).status for _ in range(2)] == ["rejected"] * 2
    assert len(tried) == 1


def test_other_bounds_cpus_and_libraries_get_their_own_result(search, tmp_path, monkeypatch):
    tried = search(OnnxHalfOnCpu())
    load(tmp_path)
    load(tmp_path, max_difference=1)
    monkeypatch.setattr(stored, "_cpu", lambda: ["another"])
    load(tmp_path)
    monkeypatch.setattr(stored, "_version", lambda library: "0")
    load(tmp_path)
    assert len(tried) == 4


def test_a_stored_result_is_checked_on_new_rows(search, tmp_path):
    tried = search(OnnxHalfOnCpu())
    for rows in (ROWS, ROWS / 2):
        assert only_trial(load(tmp_path, rows, max_difference=0.05)).status == "kept"
    assert len(tried) == 1
    assert only_trial(load(tmp_path, ROWS * 100, max_difference=0.05)).status == "rejected"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(WEIGHTS.astype("f2").tobytes(), (-WEIGHTS).astype("f2").tobytes()),
        lambda data: data.replace(b'"kept"', b'"kelp"'),
    ],
)
def test_damage_costs_only_time(search, store, tmp_path, caplog, damage):
    tried = search(OnnxHalfOnCpu())
    right = answer(load(tmp_path), ROWS)
    (path,) = store.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert all(np.array_equal(answer(load(tmp_path), ROWS), right) for _ in range(2))
    assert len(tried) == 2 and "cannot be read" in caplog.text


def test_a_store_that_cannot_be_written_costs_only_time(search, store, tmp_path, caplog):
    search(OnnxHalfOnCpu())
    store.write_text("a file")
    assert only_trial(load(tmp_path)).status == "kept" and "cannot be stored" in caplog.text


def test_readers_see_one_writer_s_whole_result(store, tmp_path):
    def write_and_read(number):
        (own := tmp_path / str(number)).mkdir()
        (own / "weights").write_text(f"{number:3}" * 100_000)
        stored.write("0" * 64, Record(level="fast", checked_on=f"{number:3}", rows_digest="", trials=()), own)
        record = stored.read("0" * 64, own / "read")
        return (own / "read/weights").read_text() == record.checked_on * 100_000

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(write_and_read, range(32)))
    assert len(list(store.iterdir())) == 1


def test_old_results_make_room_and_other_files_stay(store, monkeypatch):
    monkeypatch.setattr(stored, "MOST_BYTES", 1)
    store.mkdir()
    (store / "v1-mine.zip").write_text("not rowcall's")
    for key in "12":
        stored.write(key * 64, Record(level="fast", checked_on="", rows_digest="", trials=()), None)
    assert sorted(path.name for path in store.iterdir()) == [f"v1-{'2' * 64}.zip", "v1-mine.zip"]


def test_format_1_is_still_read(search, store, tmp_path, monkeypatch):
    tried = search(OpenVino("float32"))
    monkeypatch.setattr(stored, "key_of", lambda *facts: "0" * 64)
    store.mkdir()
    shutil.copy(Path(__file__).with_name("format_1.zip"), store / f"v1-{'0' * 64}.zip")
    model = load(tmp_path, None)
    assert not tried and (only_trial(model).status, only_trial(model).rows) == ("kept", 300)
    np.testing.assert_allclose(answer(model, ROWS), ROWS @ WEIGHTS, atol=1e-5)
    assert model.passed_on == 0
