"""On a real cluster. Functions that run on it are defined inside the tests, so that they travel by value."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid

import deltalake
import joblib
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.errors import PythonException
from pyspark.ml.linalg import Vectors
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import rowcall
from rowcall import InvalidInput, ModelError, RowcallError
from rowcall.errors import BadData, with_flags
from tests.backends import KINDS
from tests.graphs import parse
from tests.jobs.harness import COMMAND
from tests.test_command import run

pytestmark = pytest.mark.timeout(400)

METRICS = ["accuracy", "f1", "confusion", "log_loss", "roc_auc"]


@pytest.fixture(scope="module")
def table(digits):
    return pa.table({"id": 2**53 + np.arange(450), "X": list(digits.rows), "label": digits.labels})


@pytest.fixture(scope="module")
def frame(spark, table):
    return spark.createDataFrame(table)


@pytest.fixture(scope="module")
def parquet(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for number, start in enumerate(range(0, 450, 40)):
        pq.write_table(table[start : start + 40], folder / f"{number}.parquet", row_group_size=15)
    return folder


def doubler(example=((1.0, 1.0),), **options):
    return rowcall.load(lambda x: 2 * x, example=np.array(example), **options)


def jobs_started(spark):
    return max(spark.sparkContext.statusTracker().getJobIdsForGroup(), default=-1)


@pytest.mark.parametrize("partitions", [1, 7, 13])  # 13 leaves a task no file, and merges in two steps
def test_results_equal_the_local_jobs(spark, digits, table, frame, parquet, tmp_path, partitions):
    local = rowcall.evaluate(digits.path, table, label="label", metrics=METRICS)
    frame = frame.repartition(partitions)
    for data, options in ((frame, {}), (parquet, {"partitions": partitions})):
        report = rowcall.spark.evaluate(digits.path, data, label="label", metrics=METRICS, **options)
        assert (report.rows, report["accuracy"], report["f1"]) == (450, local["accuracy"], local["f1"])
        np.testing.assert_array_equal(report["confusion"], local["confusion"])
        assert [report[m] for m in METRICS[3:]] == pytest.approx([local[m] for m in METRICS[3:]], abs=1e-6)

    written = rowcall.spark.predict(digits.path, parquet, to=tmp_path / "out", partitions=partitions)
    names = sorted(os.listdir(tmp_path / "out"))
    assert (written, names[0], len(names)) == ((450, 0), "_SUCCESS", partitions + 1)
    from_files = pa.concat_tables(pq.read_table(tmp_path / "out" / name) for name in names[1:])
    for result in (from_files, rowcall.spark.predict(digits.path, frame).toArrow().sort_by("id")):
        assert result.column_names == ["id", "label", "output_label", "output_probability"]
        assert result["id"].to_pylist() == table["id"].to_pylist()
        assert result["output_label"].to_pylist() == digits.predicted.tolist()
        np.testing.assert_allclose(result["output_probability"].to_pylist(), digits.probabilities, atol=1e-5)


def test_the_same_outputs_give_the_same_bits_and_the_same_report(spark, tmp_path):
    random = np.random.default_rng(0)
    table = pa.table(
        {"x": random.normal(5e5, 1, 3001), "y": random.normal(1e6, 2, 3001), "g": np.arange(3001) % 3}
    )
    model = doubler([1.0])

    def loss(outputs, labels):
        return np.abs(outputs["output"] - labels) ** 3

    options = {"label": "y", "by": "g", "metrics": ["r2", "mse", loss]}
    report = rowcall.spark.evaluate(
        model, spark.createDataFrame(table).repartition(20), report=tmp_path / "r.html", **options
    )
    assert report.to_dict() == rowcall.evaluate(model, table, **options).to_dict()
    assert "partition " in (tmp_path / "r.html").read_text()


def test_weights_queries_groups_and_requirements_equal_the_local_ones(spark, tmp_path):
    random = np.random.default_rng(0)
    query, a, b, grade = random.integers(0, [[40], [2], [2], [3]], (4, 900))
    table = pa.table(
        {"x": random.normal(size=900).round(1), "y": grade, "q": query, "w": query / 7, "a": a, "b": b}
    )
    (tmp_path / "own.py").write_text(
        "class Heaviest:\n    most = 0\n"
        "    def update(self, outputs, labels, weights): self.most = max(self.most, weights.max())\n"
        "    def merge(self, other): self.most = max(self.most, other.most)\n"
        "    def result(self): return self.most\n"
    )
    metrics = ["ndcg@5", "mrr@5", "recall@5", "mae", f"{tmp_path}/own.py:Heaviest"]
    options = {"label": "y", "inputs": "x", "query": "q", "weight": "w", "by": "a,b", "metrics": metrics}
    frame, reports = spark.createDataFrame(table).repartition(9), []
    for judge, data in ((rowcall.spark.evaluate, frame), (rowcall.evaluate, table)):
        with pytest.raises(rowcall.errors.RequirementNotMet, match="in '1, 0', ndcg@5 is") as caught:
            judge(doubler([1.0]), data, require="each:ndcg@5>0.99", **options)
        reports.append(caught.value.report.to_dict())
    assert reports[0] == reports[1]
    assert reports[0]["metrics"]["Heaviest"] == 39 / 7

    identity = rowcall.load(lambda x: x, example=[1.0])
    cut = rowcall.spark.predict(identity, frame, keep="x", threshold=0.5, scores="logits").toArrow()
    assert cut["label"].to_pylist() == [int(x >= 0) for x in cut["x"].to_pylist()]


def test_predict_is_lazy_and_typed_and_a_bad_mapping_starts_no_job(spark, digits, frame):
    before = jobs_started(spark)
    assert rowcall.spark.predict(digits.path, frame, keep=[]).dtypes == [
        ("output_label", "bigint"),
        ("output_probability", "array<float>"),
    ]
    with pytest.raises(InvalidInput, match="nope"):
        rowcall.spark.predict(digits.path, frame, inputs={"X": "nope"})
    with pytest.raises(InvalidInput, match="nope"):
        rowcall.spark.evaluate(digits.path, frame, label="nope")
    with pytest.raises(InvalidInput, match="namespace"):
        rowcall.spark.predict(doubler(np.ones((1, 64))), frame, inputs="X", cache="somewhere")
    assert jobs_started(spark) == before


def test_a_model_travels_with_its_external_weights(spark, tmp_path):
    weights = np.random.default_rng(0).normal(size=(2, 1000)).astype(np.float32)
    graph = parse("g (float[N,2] x) => (float[N,1000] y) { y = MatMul(x, w) }")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(graph, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    model = rowcall.load(tmp_path / "m.onnx")
    shutil.rmtree(tmp_path)
    (row,) = rowcall.spark.predict(model, spark.createDataFrame([(1.0, 2.0)], "a double, b double")).collect()
    np.testing.assert_allclose(row.y, [1, 2] @ weights, atol=1e-5)


def test_a_model_is_loaded_once_a_worker_spread_over_its_cores_and_freed_by_the_next(spark, tmp_path):
    class Witness(rowcall.Model):
        independence, thread_safe = "independent", True
        specs = tuple(rowcall.TensorSpec(name, str, (None,)) for name in ("pid", "load", "thread"))
        signature = rowcall.Signature([rowcall.TensorSpec("id", "int64", (None,))], specs)

        def __init__(self, name):
            self.name = name

        def __setstate__(self, state):
            self.name, self.load = state["name"], str(uuid.uuid4())

        def run(self, inputs):
            import threading

            time.sleep(0.005)
            facts = {"pid": os.getpid(), "load": self.load, "thread": threading.get_ident()}
            return {name: [str(fact)] * len(inputs["id"]) for name, fact in facts.items()}

        def close(self):
            (tmp_path / f"{self.name}-{os.getpid()}").touch()

    def seen(name):
        result = rowcall.spark.predict(Witness(name), spark.range(4000, numPartitions=8), keep=[])
        return set(map(tuple, result.collect()))

    first = seen("first") | seen("first")
    pids = {pid for pid, _, _ in first}
    assert len({load for _, load, _ in first}) == len(pids)
    assert max(sum(pid == each for each, _, _ in first) for pid in pids) == 2
    reused = pids & {pid for pid, _, _ in seen("second")}
    assert reused and {f"first-{pid}" for pid in reused} <= set(os.listdir(tmp_path))


def test_lazy_frames_outlive_later_models_and_an_edited_module_is_not_stale(spark, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    frame, results = (
        spark.range(3, numPartitions=3).selectExpr("id", "timestamp'2020-01-02 03:04:05' as at"),
        [],
    )
    for factor in (2, 1000):
        (tmp_path / "edited.py").write_text(f"K = {factor}\ndef f(id):\n    return K * id\n")
        sys.modules.pop("edited", None)
        results.append(rowcall.spark.predict(rowcall.load("edited:f", example=[1]), frame))
        assert [row.output for row in results[-1].collect()] == [0, factor, 2 * factor]
    both = results[0].union(results[1]).selectExpr("cast(at as string) as at", "output").collect()
    assert [tuple(row) for row in both] == [("2020-01-02 03:04:05", n) for n in (0, 2, 4, 0, 1000, 2000)]


def test_vectors_odd_names_and_large_nullable_integers(spark):
    vectors = [
        Vectors.dense(1, 2, 3),
        Vectors.sparse(3, {2: 5}),
        Vectors.sparse(3, {}),
        None,
        Vectors.dense(4, 5, 6),
    ]
    ids = [2**62 + 1, None, 2**53 + 1, 0, -(2**63)]
    frame = spark.createDataFrame(list(zip(ids, vectors, strict=True)), ["the.`id", "features"]).coalesce(1)
    model = doubler([[1.0] * 3])
    rows = rowcall.spark.predict(
        model, frame, inputs="features", keep=frame.columns, on_error="keep"
    ).collect()
    assert [tuple(row[:2]) for row in rows] == list(zip(ids, vectors, strict=True))
    assert [row.output for row in rows] == [[2, 4, 6], [0, 0, 10], [0, 0, 0], None, [8, 10, 12]]
    assert [row.error and row.error[:37] for row in rows] == [None] * 3 + [
        "partition 0, row 4, column 'features'",
        None,
    ]

    model = rowcall.load(
        lambda x: {"less": x - 1, "u": x.astype(np.uint64), "h": np.float16(x > 0)}, example=[1]
    )
    frame = spark.createDataFrame([(2**62 + 1,), (None,), (-1,)], "x long")
    rows = rowcall.spark.predict(model, frame, on_error="keep").collect()
    assert [tuple(row[:3]) for row in rows] == [(2**62, 2**62 + 1, 1), (None,) * 3, (-2, 2**64 - 1, 0)]


def test_twelve_numbered_columns_empty_partitions_and_a_last_batch_of_one(spark):
    values = np.arange(5 * 12.0).reshape(5, 12)
    frame = spark.createDataFrame(values.tolist(), [str(n) for n in range(12)])
    model = doubler(values)
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 2)
    try:
        for data in (frame.coalesce(1), frame.repartition(9)):
            assert (
                sorted(row.output for row in rowcall.spark.predict(model, data).collect())
                == (2 * values).tolist()
            )
    finally:
        spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")


def test_no_rows(digits, frame):
    for empty in (frame.limit(0), frame.where("id < 0")):
        assert rowcall.spark.predict(digits.path, empty).collect() == []
        with pytest.raises(InvalidInput, match="no rows"):
            rowcall.spark.evaluate(digits.path, empty, label="label")


def test_a_failure_in_a_task_is_one_readable_error(spark, digits, frame, parquet, tmp_path):
    with pytest.raises(BadData, match=r"^partition \d+, row \d+, column 'label': ") as caught:
        rowcall.spark.evaluate(digits.path, frame.selectExpr("X", "label + 1 as label"), label="label")
    assert "\n" not in str(caught.value)
    assert str(caught.value).endswith("classes='1..10'")
    assert with_flags(caught.value).endswith("--classes 1..10")

    model = rowcall.load(lambda id: id if id.max() < 2**53 + 99 else {}["x"], example=[1])
    with pytest.raises(ModelError, match=r"\.parquet, row \d+: the model raised KeyError"):
        rowcall.spark.predict(model, parquet, to=tmp_path / "out")
    with pytest.raises(pa.ArrowInvalid, match="UNFINISHED"):
        pq.read_table(tmp_path / "out")
    with pytest.raises(ModelError):
        rowcall.spark.predict(model, parquet, to=tmp_path / "out.csv", keep=[])
    with pytest.raises(Exception, match="UNFINISHED"):
        spark.read.text(str(tmp_path / "out.csv")).count()
    with pytest.raises(PythonException, match="the model raised KeyError") as caught:
        rowcall.spark.predict(model, frame).collect()
    assert "org.apache" not in str(caught.value)

    shutil.rmtree(tmp_path / "out")
    assert rowcall.spark.predict(digits.path, parquet, to=tmp_path / "out").rows == 450
    assert pq.read_table(tmp_path / "out").num_rows == 450
    for taken in (tmp_path / "out", parquet):
        with pytest.raises(InvalidInput, match="new or empty folder"):
            rowcall.spark.predict(digits.path, parquet, to=taken)


def test_the_cache_is_a_folder_on_the_executors(spark, tmp_path):
    def noted(id):
        with open(tmp_path / "seen", "a") as file:
            file.write("." * len(id))
        return -id

    model = rowcall.load(noted, example=[1], independence="independent")
    for rows, seen in ((100, 100), (130, 30)):
        (tmp_path / "seen").write_text("")
        cache = rowcall.Cache(tmp_path / "cache", namespace="noted")
        result = rowcall.spark.predict(model, spark.range(rows, numPartitions=rows // 30), cache=cache)
        assert ([row.output for row in result.collect()], len((tmp_path / "seen").read_text())) == (
            [-n for n in range(rows)],
            seen,
        )


@pytest.mark.parametrize("job", ["evaluate", "predict"])
def test_every_row_counts_once_when_an_executor_is_killed(spark, parquet, tmp_path, job):
    def treacherous(id):
        if (id == 2**53 + 300).any() and not (tmp_path / "killed").exists():
            with open(f"/proc/{os.getppid()}/stat") as daemon:
                executor = int(daemon.read().rpartition(")")[2].split()[1])
            with open(f"/proc/{executor}/cmdline") as command:
                assert "CoarseGrainedExecutorBackend" in command.read()
            (tmp_path / "killed").touch()
            os.kill(executor, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        return (id - 2**53).astype(float)

    model = rowcall.load(treacherous, example=[2**53], independence="independent")
    if job == "evaluate":
        frame = spark.read.parquet(str(parquet)).selectExpr("id", "0.0d as zero").repartition(20)
        report = rowcall.spark.evaluate(model, frame, label="zero", metrics=["mae"])
        assert (report.rows, report["mae"]) == (450, 224.5)
    else:
        rowcall.spark.predict(model, parquet, to=tmp_path / "out", keep=[], partitions=6)
        assert pq.read_table(tmp_path / "out")["output"].to_pylist() == list(range(450))
        assert len(os.listdir(tmp_path / "out")) == 7
    assert (tmp_path / "killed").exists()


def test_the_commands(master, connect_url, digits, tmp_path):
    (tmp_path / "m.py").write_text("def f(label):\n    return label + 1\nf.example = [1]\n")
    result = run("evaluate", digits.path, digits.csv, "--label", "label", "--json", "--spark", connect_url)
    assert json.loads(result.stdout)["metrics"]["accuracy"] == (digits.predicted == digits.labels).mean()
    result = run("predict", f"{tmp_path}/m.py:f", digits.csv, "-o", tmp_path / "out.csv", "--spark", master)
    assert result.returncode == 0, result.stderr
    assert (
        (tmp_path / "out.csv/part-00000000.csv")
        .read_text()
        .splitlines()[1]
        .endswith(f",{digits.labels[0] + 1}")
    )


def test_what_is_missing_is_named(master, digits, tmp_path, monkeypatch):
    arguments = ["evaluate", digits.path, digits.csv, "--label", "label", "--spark", master]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    monkeypatch.setenv("PYSPARK_PYTHON", str(tmp_path / "bare/bin/python"))
    monkeypatch.setenv("PYSPARK_DRIVER_PYTHON", sys.executable)
    result = run(*arguments)
    assert (result.returncode, "org.apache.spark.api" in result.stderr) == (1, False)
    assert "the executors need rowcall" in result.stderr.splitlines()[-1]
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    assert "Spark needs Java 17" in run(*arguments).stderr


def test_a_model_whose_file_was_overwritten_is_not_sent(spark, digits, frame, tmp_path):
    model = rowcall.load(shutil.copy(digits.path, tmp_path / "m.onnx"), outputs=["output_label"])
    (tmp_path / "m.onnx").write_bytes(b"something else")
    with pytest.raises(RowcallError, match="overwritten"):
        rowcall.spark.predict(model, frame)


def test_every_kind_of_model_travels(spark, tmp_path):
    for kind in KINDS:
        (folder := tmp_path / kind.__name__).mkdir()
        case = kind(folder, 0)
        model = rowcall.load(case.source)
        shutil.rmtree(folder)
        frame = spark.createDataFrame(case.table).coalesce(1)
        scored = rowcall.spark.predict(model, frame, inputs=case.columns).toArrow().sort_by("id")
        case.check(scored[case.output].to_pylist())


@pytest.mark.slow
def test_blanks_old_timestamps_and_notices_are_as_in_a_local_job(spark, tmp_path, caplog):
    source, dates = tmp_path / "in", pa.array([253_402_214_400 * 10**6] * 2, "timestamp[us]")
    source.mkdir()
    rows = pa.table({"a": [1.0, None], "b": [2.0, 2.0], "note": ["=1", "x"], "until": dates})
    for name in ("1", "2"):
        pq.write_table(rows, source / f"{name}.parquet", use_deprecated_int96_timestamps=True)
    out = tmp_path / "out.csv"
    assert rowcall.spark.predict(doubler(), source, to=out, missing_as_nan=True, partitions=2) == (4, 0)
    assert "NaN in an output: 2." in caplog.text
    assert "does not run them: 2." in caplog.text
    assert (out / "part-00000001.csv").read_text().count("9999-12-31") == 2
    (source / "_delta_log").mkdir()
    with pytest.raises(InvalidInput, match="Delta table"):
        rowcall.spark.evaluate(doubler(), source, label="b")


def test_executors_run_the_candidate_that_the_driver_picked_or_fail(spark, tmp_path, monkeypatch):
    from pyspark import TaskContext

    from rowcall.optimizers import search
    from rowcall.optimizers.candidates.onnx_half import OnnxHalf
    from tests.optimizers.harness import ROWS, WEIGHTS, linear

    class Anywhere(OnnxHalf):
        def unavailable(self, network):
            return None

    class OnlyOnTheDriver(OnnxHalf):
        name = "rare"

        def unavailable(self, network):
            return "its CPU is too old" if TaskContext.get() else None

    def predict(candidate):
        monkeypatch.setattr(search, "CANDIDATES", [candidate])
        model = rowcall.load(linear(tmp_path, "y"), example=ROWS, optimize="fast")
        frame = spark.createDataFrame([(row,) for row in ROWS.tolist()], "x array<float>")
        return np.array([row.y for row in rowcall.spark.predict(model, frame).collect()])

    monkeypatch.setattr(search, "MARGIN", 0)
    assert 1e-4 < np.abs(predict(Anywhere()) - ROWS @ WEIGHTS).max() < 2e-2
    with pytest.raises(Exception, match=r"rare cannot run on .*, since its CPU is too old"):
        predict(OnlyOnTheDriver())


def test_a_folder_of_files_and_json_values(spark, tmp_path):
    def letters(audio):
        return {"letters": [[{"code": code} for code in file] for file in audio]}

    model, expected = rowcall.load(letters, example={"audio": [b"a"]}), {}
    (tmp_path / "in").mkdir()
    for number in range(70):  # the first task sees only empty lists
        (tmp_path / f"in/{number}.wav").write_bytes(file := bytes([number] * (number > 40)))
        expected[f"{number}.wav"] = [{"code": code} for code in file]
    rowcall.spark.predict(model, tmp_path / "in", to=tmp_path / "out.parquet", partitions=3)
    frame = spark.read.format("binaryFile").load(str(tmp_path / "in"))
    written, lazy = pq.read_table(tmp_path / "out.parquet"), rowcall.spark.predict(model, frame).toArrow()
    assert written.column_names == ["path", "folder", "letters"]
    found = [
        {os.path.basename(r["path"]): r["letters"] for r in each.to_pylist()} for each in (written, lazy)
    ]
    assert found[0] == expected
    assert found[1] == {name: value for name, value in expected.items() if value}  # Spark skips empty files


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A forest's file, and 40 rows in four files. Ten have a colour that it never saw."""
    folder = tmp_path_factory.mktemp("colours")
    rows = pd.DataFrame({"colour": ["red", "blue"] * 20, "label": [0, 1] * 20})
    steps = OneHotEncoder(handle_unknown="ignore", sparse_output=False), RandomForestClassifier(3)
    joblib.dump(make_pipeline(*steps).fit(rows[["colour"]], rows["label"]), folder / "m.joblib")
    rows.loc[::4, "colour"] = "green"
    for start in range(0, 40, 10):
        rows[start : start + 10].to_parquet(folder / f"{start}.parquet")
    return folder / "m.joblib", f"{folder}/*.parquet"


def test_a_kept_model_is_not_reused_across_optimize_off_and_auto(spark, colours):
    def as_graph(outputs, labels):
        from rowcall.spark.executor import _engines

        (engine,) = _engines.values()
        return np.full(len(labels), type(engine.model).__name__ == "OptimizedModel", float)

    for optimize in ("auto", "off"):
        model = rowcall.load(colours[0], optimize=optimize)
        report = rowcall.spark.evaluate(model, colours[1], label="label", metrics=[as_graph], partitions=4)
        assert report["as_graph"] == (optimize == "auto")


def test_unseen_categories_are_counted_in_the_drivers_notice(spark, colours, tmp_path, caplog):
    model, data = rowcall.load(colours[0]), colours[1]
    rowcall.evaluate(model, data, label="label")
    rowcall.spark.evaluate(model, spark.read.parquet(data), label="label")
    rowcall.spark.predict(model, data, label="label", to=tmp_path / "out", partitions=4)
    assert re.findall(r"never saw.*: (\d+) cells", caplog.text) == ["10"] * 3


def test_a_frames_categories_and_string_labels_cross_as_strings(spark):
    rows = pd.DataFrame({"colour": ["red", "blue", "blue"] * 100, "label": ["hot", "cold", "cold"] * 100})
    steps = OneHotEncoder(handle_unknown="ignore"), RandomForestClassifier(3, bootstrap=False)
    model = rowcall.load(make_pipeline(*steps).fit(rows[["colour"]], rows["label"]))
    frame = spark.createDataFrame(pa.table(rows))
    answers = rowcall.spark.predict(model, frame).toArrow()
    assert answers["predicted_label"].to_pylist() == answers["label"].to_pylist() == rows["label"].tolist()
    report = rowcall.spark.evaluate(model, frame, label="label", by="colour", metrics=["accuracy"])
    assert {name: (group.rows, group.metrics["accuracy"]) for name, group in report.groups.items()} == {
        "blue": (200, 1),
        "red": (100, 1),
    }


def test_explanations_are_those_of_a_local_job(spark, colours):
    model, data = rowcall.load(colours[0]), colours[1]
    options, frame = {"label": "label", "explain": True}, spark.read.parquet(data)
    answers = rowcall.spark.predict(model, frame.coalesce(1), reasons=1, **options).toArrow().to_pylist()
    local = rowcall.predict(model, data, reasons=1, **options).to_pylist()
    assert sorted(map(str, answers)) == sorted(map(str, local)) and any(row["reasons"] for row in local)
    importance = rowcall.spark.evaluate(model, frame.repartition(3), **options).importance
    assert importance == rowcall.evaluate(model, data, **options).importance != {}


def test_tables_workbooks_and_stored_predictions_are_read_on_the_executors(spark, tmp_path):
    rows = pd.DataFrame({"guess": [0, 1, 1, 1], "label": [0, 1, 0, 1], "shop": ["a", "é", "a", "c"]})
    deltalake.write_deltalake(tmp_path / "table", pa.table(rows), partition_by="shop")
    deltalake.DeltaTable(tmp_path / "table").delete("shop = 'c'")
    rows[:3].to_excel(tmp_path / "book.xlsx", sheet_name="Scores", index=False)
    (tmp_path / "rows.json").write_text(rows[:3].to_json(orient="records", force_ascii=False), "cp1252")
    paths = [str(tmp_path / name) for name in ("table", "book.xlsx", "rows.json")]
    report = rowcall.spark.evaluate("column://guess", paths, label="label", sheet="Scores", encoding="cp1252")
    assert [(part.rows, part["accuracy"]) for part in report.datasets.values()] == [(3, 2 / 3)] * 3
    report = rowcall.spark.evaluate("column://guess", spark.createDataFrame(pa.table(rows)), label="label")
    assert report["accuracy"] == 3 / 4


def test_a_frame_of_predictions_keeps_its_classes(spark):
    rows = pd.DataFrame({"x": [0.0, 1, 2, 3], "y": list("aaba")})
    model = LogisticRegression().fit(rows[["x"]], rows["y"])
    scored = rowcall.spark.predict(model, spark.createDataFrame(rows), label="y")
    stored, direct = (
        rowcall.spark.evaluate("column://probabilities", scored, label="y"),
        rowcall.evaluate(model, rows, label="y"),
    )
    assert (stored.metrics, stored.by_class) == (direct.metrics, direct.by_class)
    assert (stored.intervals, stored.operating_points) == (direct.intervals, direct.operating_points)


def test_spark_connect_gives_the_same_results_and_gets_the_model_once(
    connect, digits, table, parquet, tmp_path, monkeypatch
):
    files, plans = [], []
    add, execute = connect.client.add_artifacts, connect.client._stub.ExecutePlan
    monkeypatch.setattr(connect.client, "add_artifacts", lambda *a, **k: (files.append(a), add(*a, **k)))
    monkeypatch.setattr(
        connect.client._stub, "ExecutePlan", lambda r, **k: plans.append(r.ByteSize()) or execute(r, **k)
    )
    graph = onnx.load(digits.path)
    graph.doc_string = np.random.default_rng(0).bytes(1 << 20).hex()
    onnx.save(graph, model := tmp_path / "large.onnx")

    local = rowcall.evaluate(model, table, label="label", metrics=METRICS)
    frame = connect.read.parquet(str(parquet)).repartition(11)
    for data in (frame, parquet):
        report = rowcall.spark.evaluate(model, data, label="label", metrics=METRICS)
        np.testing.assert_array_equal(report["confusion"], local["confusion"])
        assert [report[m] for m in METRICS[3:]] == pytest.approx([local[m] for m in METRICS[3:]], abs=1e-6)
    assert rowcall.spark.predict(model, parquet, to=tmp_path / "out") == (450, 0)
    scored = rowcall.spark.predict(model, frame).toArrow().sort_by("id")
    for result in (pq.read_table(tmp_path / "out"), scored):
        assert result["id"].to_pylist() == table["id"].to_pylist()
        assert result["output_label"].to_pylist() == digits.predicted.tolist()
    assert len(files) == 1 and 0 < max(plans) < 1 << 18

    with pytest.raises(BadData, match=r"^partition \d+, row \d+, column 'label': .*classes='1..10'$"):
        rowcall.spark.evaluate(model, frame.limit(99).selectExpr("X", "label + 1 as label"), label="label")
    with pytest.raises(InvalidInput, match="no rows"):
        rowcall.spark.evaluate(model, frame.limit(0), label="label")


HANGS_ONCE = """
import os, time
import numpy as np

def double(x):
    if x.max() >= 89_000 and not os.path.exists("{folder}/stuck"):
        open("{folder}/stuck", "w").close()
        while not os.path.exists("{folder}/released"):
            time.sleep(0.05)
    with open("{folder}/computed", "ab", buffering=0) as file:
        file.write(x.tobytes())
    return 2 * x

double.example = np.array([1.0, 2.0])
"""


def test_a_killed_job_is_resumed_while_its_task_lives_on(spark, connect_url, tmp_path):
    values, data, out = np.arange(100_000.0), tmp_path / "in.parquet", tmp_path / "out"
    pq.write_table(pa.table({"x": values}), data, compression="none", use_dictionary=False)
    (tmp_path / "m.py").write_text(HANGS_ONCE.format(folder=tmp_path))
    model = f"{tmp_path}/m.py:double"
    try:
        with subprocess.Popen([*COMMAND, "predict", model, data, "-o", out, "--spark", connect_url]) as job:
            try:
                awaited = [tmp_path / "stuck", *(out / f".part-{n:08}.done" for n in range(10))]
                while not all(path.exists() for path in awaited):
                    assert job.poll() is None
                    time.sleep(0.05)
            finally:
                job.kill()
        (tmp_path / "computed").unlink()
        with pytest.raises(InvalidInput, match="keep= was not given"):
            rowcall.spark.predict(model, data, to=out, keep=["x"], resume=True)
        shutil.copytree(out, tmp_path / "copy")
        assert rowcall.spark.predict(model, data, to=out, resume=True) == (100_000, 0)
        assert rowcall.predict(model, data, to=tmp_path / "copy", resume=True) == (100_000, 0)
        for folder in (out, tmp_path / "copy"):
            np.testing.assert_array_equal(pq.read_table(folder)["output"], 2 * values)
            assert len(os.listdir(folder)) == 13
        assert len(np.unique(np.fromfile(tmp_path / "computed"))) < 17_000
    finally:
        (tmp_path / "released").touch()


def test_a_connect_server_that_does_not_answer_is_one_line(digits):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"sc://127.0.0.1:{closed.getsockname()[1]}"
        result = run("evaluate", digits.path, digits.csv, "--label", "label", "--spark", url)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert f"cannot start Spark on {url}" in result.stderr and "refused" in result.stderr
