"""Explanations in the engine, in jobs and behind a port."""

import asyncio
import gzip
import json
import threading

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jsonschema import validate
from sklearn.linear_model import LinearRegression, LogisticRegression

import rowcall
from rowcall.optimizers.explain.plans import PlanExplainer
from rowcall.server.capture.capture import Capture
from rowcall.wire.records.codec import RecordsCodec
from tests.doubles import WAIT
from tests.jobs.harness import command
from tests.serving import get, post

COLUMNS = ["income", "age", "plan", "debt"]
ADDED = [f"contribution_{name}" for name in COLUMNS]


def assert_explained(found, loans, sign=1):
    np.testing.assert_allclose(found["base_value"], sign * loans.base, atol=1e-5)
    np.testing.assert_allclose(np.transpose([found[n] for n in ADDED]), sign * loans.contributions, atol=1e-5)


def assert_reasons(found, loans, cut=0.5, as_sent=lambda value: value, sign=1):
    """Up to two, of those that push the answer's way."""
    for reasons, record, score, row in zip(
        found, loans.records, loans.scores, loans.contributions, strict=True
    ):
        push = row if score >= cut else -row
        best = [n for n in np.argsort(-push)[:2] if push[n] > 0]
        assert list(reasons) == [
            {
                "column": COLUMNS[n],
                "value": as_sent(record[COLUMNS[n]]),
                "contribution": pytest.approx(sign * row[n], abs=1e-5),
            }
            for n in best
        ]


def as_text(value):
    return None if value is None else str(value)


@pytest.mark.parametrize("options", [{}, {"mode": "inplace"}, {"processes": True, "workers": 1}], ids=str)
def test_the_engine(loans, options):
    with rowcall.Engine(loans.path, **options) as engine:
        found = asyncio.run(engine.apredict(loans.frame, explain=True, reasons=2))
        assert_explained(found, loans)
        assert_reasons(found["reasons"], loans)
        np.testing.assert_equal(
            engine.predict(loans.frame), {n: found[n] for n in ("label", "probabilities")}
        )
        lone = engine.submit(loans.records[:1], reasons=2, outputs=["probabilities"]).result()
        assert list(lone) == ["probabilities", "reasons"] and lone["reasons"][0] == found["reasons"][0]
        assert engine.predict(loans.frame[:0], explain=True, reasons=1)["reasons"].shape == (0,)
        for bad in {"reasons": 0}, {"reasons": True}, {"explain": "no"}:
            with pytest.raises(rowcall.InvalidInput, match="expected"):
                engine.predict(loans.frame, **bad)


def test_a_swap_and_the_cache_keep_models_and_methods_apart(loans, tmp_path):
    with rowcall.Engine(loans.path, cache=tmp_path) as engine:
        engine.predict(loans.frame)
        for _ in range(2):
            assert_explained(engine.predict(loans.frame, explain=True), loans)
        assert engine.stats().cache_hits == 60
        engine.swap("examples/digits.onnx")
        with pytest.raises(rowcall.InvalidInput, match="cannot be explained exactly: it is not a tree"):
            engine.predict(np.ones((1, 64)), explain=True)
        engine.swap(loans.path)
        assert_explained(engine.predict(loans.frame, explain=True), loans)
        assert engine.stats().cache_hits == 120


def test_predictions_do_not_wait_for_explanations(loans, monkeypatch):
    gate, explain = threading.Event(), PlanExplainer.__call__
    with rowcall.Engine(loans.path, workers=1, mode="sequential", max_queue=120) as engine:
        before = threading.active_count()
        engine.predict(loans.frame, explain=True)
        assert threading.active_count() > before
        monkeypatch.setattr(PlanExplainer, "__call__", lambda *given: gate.wait(WAIT) and explain(*given))
        flood = []
        with pytest.raises(rowcall.Overloaded):
            flood.extend(engine.submit(loans.frame, explain=True) for _ in range(4))
        assert len(engine.predict(loans.frame)["label"]) == 60 and not flood[0].done()
        gate.set()
        assert_explained(flood[-1].result(), loans)


def test_a_job_in_memory_with_a_threshold_and_another_positive_class(loans):
    found = rowcall.predict(loans.path, loans.frame, explain=True, reasons=2, top_k=1)
    assert list(found) == ["plan", "label", "top_class", "top_score", "base_value", *ADDED, "reasons"]
    assert_explained(found, loans)
    assert_reasons(found["reasons"], loans, as_sent=as_text)
    options = {"threshold": 0.8, "classes": ["repaid", "late"], "positive": "repaid"}
    found = rowcall.predict(loans.path, loans.frame, explain=True, reasons=2, **options)
    assert_explained(found, loans, -1)
    assert_reasons(found["reasons"], loans, 0.2, as_text, -1)


def test_a_matrix_is_explained_by_the_datas_columns_and_a_bad_row_is_kept():
    model = LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [1, 3, -4])
    data = pa.table({"rooms": [2, None, 1], "floor": [0.5, 1, 0]})
    first, bad, last = rowcall.predict(model, data, reasons=5, on_error="keep")["reasons"].to_pylist()
    assert [(r["column"], r["value"], round(r["contribution"], 6)) for r in first] == [
        ("rooms", 2, 4),
        ("floor", 0.5, -2.5),
    ]
    assert bad is None and [reason["column"] for reason in last] == ["rooms"]


def test_values_come_back_as_they_were_sent(serve, tmp_path):
    frame = pd.DataFrame({"owns": [True, False, True], "debt": [12345678901, 2, 0], "age": [0.1, 2, 0]})
    joblib.dump(model := LinearRegression().fit(frame, [9, 2, 7.5]), path := tmp_path / "model.joblib")
    frame[:1].to_csv(data := tmp_path / "rows.csv", index=False)
    records, right = frame[:1].to_dict("records"), {"owns": "true", "debt": "12345678901", "age": "0.1"}
    rowcall.predict(model, data, reasons=3, to=tmp_path / "out.jsonl")
    with rowcall.Engine(model) as engine:
        given = records, records, frame, frame.astype(object).to_dict("series"), pa.table(frame)
        lists = [engine.predict(each, reasons=3)["reasons"][0] for each in given]
        (plain,) = engine.predict([records[0] | {"owns": 1}], reasons=3)["reasons"]
        assert {repr(reason["value"]) for reason in plain} == {"1", "12345678901", "0.1"}
    lists.append(
        serve(path).connect().ask(post(records[0], path="/models/m/predict?reasons=3")).json["reasons"]
    )
    for reasons in *lists, json.loads((tmp_path / "out.jsonl").read_text())["reasons"]:
        assert {reason["column"]: json.dumps(reason["value"]) for reason in reasons} == right
    reasons = rowcall.predict(model, frame, reasons=3)["reasons"][0]
    assert {reason["column"]: reason["value"] for reason in reasons} == right
    assert len(rowcall.predict(model, frame[:1] * 0, reasons=3)["reasons"][0]) == 0


def test_reasons_push_towards_the_predicted_class_of_several():
    x = np.eye(3).repeat(5, axis=0)
    model = LogisticRegression().fit(x, np.repeat(["a", "b", "c"], 5))
    found = rowcall.predict(model, pa.table({"pixels": list(np.eye(3) + 0.1)}), reasons=3)
    assert [[r["column"] for r in row] for row in found["reasons"].to_pylist()] == [
        [f"pixels_{n}"] for n in range(3)
    ]


def test_files_and_parts(loans, tmp_path):
    loans.frame.to_parquet(data := tmp_path / "loans.parquet")
    command("predict", loans.path, data, "--reasons", 2, "-o", lines := tmp_path / "out.jsonl")
    assert_reasons([json.loads(line)["reasons"] for line in lines.read_text().splitlines()], loans)
    rowcall.predict(loans.path, data, explain=True, to=tmp_path / "out.csv")
    assert_explained(pd.read_csv(tmp_path / "out.csv"), loans)
    options = {"to": f"{tmp_path}/parts/", "explain": True, "resume": True}
    for _ in range(2):
        rowcall.predict(loans.path, data, reasons=2, **options)
    assert_explained(found := pq.read_table(tmp_path / "parts").to_pydict(), loans)
    assert_reasons(found["reasons"], loans, as_sent=as_text)
    with pytest.raises(rowcall.InvalidInput, match=r"reasons.* was 2 and is now 3"):
        rowcall.predict(loans.path, data, reasons=3, **options)


def test_evaluate(loans, tmp_path):
    data, page = loans.frame.assign(late=loans.late, weight=np.arange(60) / 7), tmp_path / "report.html"
    options = {"label": "late", "weight": "weight", "explain": True, "threshold": 0.3}
    report = rowcall.evaluate(loans.path, data, report=page, **options)
    right = dict(zip(COLUMNS, np.average(np.abs(loans.contributions), 0, data["weight"]), strict=True))
    assert report.importance == pytest.approx(right, abs=1e-5) and report.to_dict()["scale"] == "log-odds"
    assert list(report.importance) == sorted(right, key=right.get, reverse=True)
    assert rowcall.evaluate(loans.path, [data[41:], data[:41]], **options).importance == report.importance
    assert report.metrics == rowcall.evaluate(loans.path, data, **options | {"explain": False}).metrics
    worst = np.abs(loans.late - loans.scores)[1:].argmax() + 1
    row = loans.contributions[worst]
    best = (row if loans.scores[worst] >= 0.3 else -row).argmax()
    assert "Mean absolute contribution (log-odds)" in page.read_text()
    assert f"{COLUMNS[best]} {row[best]:+.3g}" in page.read_text()
    rowcall.evaluate(loans.path, data, report=page, label="late", explain=True, positive=0)
    best = (row if loans.scores[worst] >= 0.5 else -row).argmax()
    assert f"{COLUMNS[best]} {-row[best]:+.3g}" in page.read_text()


def test_the_routes(loans, serve, tmp_path):
    server = serve(
        loans.path,
        threshold=0.2,
        keep=["id"],
        server={"capture": Capture(tmp_path, share=1, max_bytes=1 << 20)},
    )
    ask, records = server.connect().ask, [record | {"id": n} for n, record in enumerate(loans.records)]
    paths = ask(get("/openapi.json")).json["paths"]

    def reply(path, body, query=""):
        found = ask(post(body, path=path + query)).json
        validate(found, paths[path]["post"]["responses"]["200"]["content"]["application/json"]["schema"])
        return found

    plain, found = (reply("/models/m/predict", records, q) for q in ("", "?explain=true&reasons=2"))
    kserve = reply("/v1/models/m:explain", {"instances": records}, "?reasons=2")
    assert kserve["predictions"] == plain
    assert found == [a | b for a, b in zip(plain, kserve["explanations"], strict=True)]
    assert {(row["scale"], *row["contributions"]) for row in found} == {("log-odds", *COLUMNS)}
    np.testing.assert_allclose(
        [[*row["contributions"].values()] for row in found], loans.contributions, atol=1e-5
    )
    assert_reasons([row["reasons"] for row in found], loans, 0.2)
    lone = reply("/models/m/predict", records[0], "?reasons=2&top_k=1")
    assert list(lone) == ["id", "label", "top_class", "top_score", "reasons"]
    assert ask(post([], path="/models/m/predict?explain=true&reasons=1")).json == []
    assert ask(get("/v1/models/m")).json == {"name": "m", "ready": True}
    for query in "explain=yes", "reasons=0":
        assert ask(post(records, path=f"/models/m/predict?{query}")).status == 400
    server.stop()
    captured = pq.read_table(tmp_path)
    assert len(captured) == 181 and "base_value" not in captured.column_names


def test_the_server_explains_on_threads_that_no_prediction_needs(loans, serve, monkeypatch):
    ask, threads = serve(loans.path).connect().ask, {}
    for owner, name in (PlanExplainer, "__call__"), (RecordsCodec, "decode"), (RecordsCodec, "encode"):

        def noting(*given, name=name, own=getattr(owner, name)):  # noqa: B008
            threads[name] = threading.current_thread().name
            return own(*given)

        monkeypatch.setattr(owner, name, noting)
    for _ in range(50):  # by now a run this short would be inline
        assert ask(post(loans.records[0], path="/models/m/predict?explain=true")).status == 200
    assert threads["__call__"] != threads["decode"]
    body = gzip.compress(json.dumps(loans.records * 40).encode())
    assert ask(post(body, "Content-Encoding: gzip", path="/models/m/predict?explain=true")).status == 200
    assert threads["decode"] == threads["encode"] == "rowcall-explain_0"


def test_a_network_is_refused_and_goes_on_serving(serve):
    ask, record = serve("examples/digits.onnx").connect().ask, {"X": [0] * 64}
    for _ in range(2):
        reply = ask(post(record, path="/models/m/predict?explain=true"))
        assert reply.status == 400 and "cannot be explained exactly" in reply.json["error"]
    assert ask(post(record, path="/models/m/predict?explain=false")).status == 200
    assert "/v1/models/m:explain" not in ask(get("/openapi.json")).json["paths"]
