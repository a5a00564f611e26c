"""Mirrored requests, their comparison, and promotion on that evidence."""

import json
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rowcall
from rowcall import Signature, TensorSpec
from rowcall.server.capture.capture import Capture
from rowcall.server.rollout import shadow
from tests.doubles import Scaler
from tests.engine.test_methods import both
from tests.graphs import save
from tests.serving import first_value, get, post, row, until

SHADOW = "default_version = 1\nshadow = 2"
PROMOTE = "default_version = 1\npromote = { min_agreement = 0.9, rows = 20 }"


class Double(rowcall.Model):
    independence, thread_safe = "independent", True

    def __init__(self, function, shape=(None, 2), dtype="float32", classes=None, name="x"):
        self.signature = Signature([TensorSpec(name, "float32", (None, 2))], [TensorSpec("y", dtype, shape)])
        self.function, self.classes = function, classes

    def run(self, inputs):
        return {"y": self.function(*inputs.values())}


def records(site, rows):
    response = site.client.ask(post(rows, path="/models/m/predict"))
    assert response.status == 200, response.body
    return response.json


def test_the_figures_are_those_of_compare(site, digits):
    from sklearn.naive_bayes import GaussianNB

    models = [GaussianNB(var_smoothing=s).fit(digits.rows, digits.labels) for s in (0.01, 0.5)]
    site.start(
        SHADOW, dict(enumerate(map(rowcall.load, models), 1))
    ).server.repository.rollouts.keeps_rows = True
    rows, name = np.unique(digits.rows, axis=0)[:300], rowcall.load(models[0]).signature.inputs[0].name
    for part in [*np.array_split(rows, 40), rows[:50]]:
        answers = records(site, [{name: each} for each in part.tolist()])
        assert [each["label"] for each in answers] == models[0].predict(part).tolist()
    figures, report = (
        site.figures(2, rows=300, repeated=50),
        rowcall.compare(*models, {name: rows.astype(float)}),
    )
    differing = rows[models[0].predict(rows) != models[1].predict(rows)]
    assert figures["disagreements"] == report.disagreements == len(differing) > 10
    assert (figures["agreement"], figures["agreement_on"]) == (report.agreement, "class")
    assert figures["max_difference"] == pytest.approx(report.max_difference)
    assert figures["seconds"] > 0 < figures["default_seconds"]
    assert [each["inputs"][name] for each in figures["differing_rows"]] == differing[:-11:-1].tolist()
    assert all(each["default"]["label"] != each["shadow"]["label"] for each in figures["differing_rows"])
    families = text_string_to_metric_families(site.client.ask(get("/metrics")).body.decode())
    series = {s.name: s for family in families for s in family.samples if s.labels.get("version") == "2"}
    assert series["rowcall_shadow_disagreements_total"].value == len(differing)
    assert series["rowcall_rollout_state"].labels["state"] == "shadow"
    assert series["rowcall_requests_total"].value == 0


def test_joined_requests_are_mirrored_and_no_row_is_kept_without_capture(site):
    site.start(SHADOW, {1: 2, 2: 3})
    for start in range(0, 200, 8):
        site.client.send(b"".join(post(row(value)) for value in range(start, start + 8)))
        assert [first_value(site.client.read()) for _ in range(8)] == [2 * n for n in range(start, start + 8)]
    figures = site.figures(2, rows=200)
    assert (figures["disagreements"], figures["max_difference"], figures["differing_rows"]) == (199, 199, [])


def test_a_hanging_shadow_delays_nobody_and_what_is_skipped_is_counted(site, monkeypatch):
    monkeypatch.setattr(shadow, "MAX_WAITING", 5)
    monkeypatch.setattr(shadow, "PATIENCE", 0.05)
    site.start(SHADOW + "\npromote = {}\nworkers = 2", {1: Scaler(), 2: (hanging := Scaler(held=True))})
    try:
        site.answering()
        hanging.wait_until_entered()
        assert {site.answering() for _ in range(30)} == {1}
        assert site.figures(2, skipped=25, errors=1)["skipped"] == 25
        until(lambda: site.states()[2] == "held")
        assert ("no answer within" in site.status(2)["reason"], len(hanging.batches)) == (True, 1)
    finally:
        hanging.gate.set()


def test_nothing_is_mirrored_while_callers_wait_or_the_server_is_busy(site, monkeypatch):
    looks, loop_time = [], shadow.Shadow._loop_time
    monkeypatch.setattr(shadow.Shadow, "_loop_time", lambda own: looks.append(1) or loop_time(own))

    def is_idle_for_a_while():
        looks.clear()
        until(lambda: len(looks) > 6)
        return mirror.batches == []

    monkeypatch.setattr(shadow, "MAX_LOAD", 0)
    site.start(SHADOW + "\nworkers = 1", {1: (default := Scaler()), 2: (mirror := Scaler())})
    site.answering()
    assert is_idle_for_a_while()
    default.wait_until_entered()
    default.gate.clear()
    site.client.send(post(row(2)))
    default.wait_until_entered()
    site.server.connect().send(post(row(3)))
    until(lambda: site.server.repository.defaults["m"].endpoint.engine.waiting_rows)
    monkeypatch.setattr(shadow, "MAX_LOAD", np.inf)
    assert is_idle_for_a_while()
    default.gate.set()
    assert site.client.read().status == 200
    assert site.figures(2, rows=3)["agreement"] == 1


def test_a_large_request_is_mirrored_in_parts(site):
    site.start(SHADOW, {1: Scaler(), 2: (mirror := Scaler())})
    records(site, [{"x": [value, value]} for value in range(3000)])
    assert site.figures(2, rows=3000)["agreement"] == 1
    assert mirror.batches[0] == [0] and max(map(len, mirror.batches)) <= 1024


def test_a_coupled_model_gets_each_request_alone_and_whole(site):
    graph = "g (float[N,2] x) => (float[{}] y) {{ top = ReduceMax<keepdims=0>(x) y = {} }}".format
    for shape, last, rows in [("N,2", "Sub(x, top)", 60), ("", "Neg(top)", 30)]:
        for version in (1, 2):
            (site.folder / f"m/{version}").mkdir(parents=True, exist_ok=True)
            save(site.folder / f"m/{version}", graph(shape, last).replace("float[]", "float"))
        site.start(SHADOW)
        for value in range(30):
            tensor = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [value, 0, value, -1]}
            assert site.client.ask(post({"inputs": [tensor]})).status == 200
        figures = site.figures(2, rows=rows)
        assert (figures["rows"], figures["agreement"], figures["errors"]) == (rows, 1, 0)


def test_requests_for_some_of_the_outputs_are_compared_on_those(site):
    site.start(SHADOW, {1: Scaler(2), 2: Scaler(3, "yzw")})
    for value, names in enumerate(["z", "y", "zy", "", "z"], 1):
        assert site.client.ask(post(row(value, outputs=[{"name": name} for name in names]))).status == 200
    figures = site.figures(2, rows=5)
    assert (figures["disagreements"], figures["errors"]) == (3, 0)


def test_each_signature_is_mirrored_to_the_one_with_its_inputs(site):
    site.start(SHADOW, {1: both(1), 2: both(2)})
    assert records(site, [{"x": [0, 0]}, {"x": [1, 1]}]) == [{"y": 0}, {"y": 2}]
    assert [each["size"] for each in records(site, [{"text": ""}, {"text": "abc"}])] == [0, 6]
    figures = site.figures(2, rows=4)
    assert (figures["disagreements"], figures["max_difference"], figures["errors"]) == (2, 6, 0)


def test_a_score_that_is_nan_agrees_only_with_the_same_answer(site):
    def nan_from(least):
        return Double(lambda x: np.where(x >= least, np.nan, x * np.float32([1, 2])), classes=[*"ab"])

    site.start(SHADOW, {1: nan_from(8), 2: nan_from(5)})
    records(site, [{"x": [value, value]} for value in range(10)])
    assert site.figures(2, rows=10)["disagreements"] == 3


def test_texts_agree_only_to_the_letter_and_may_be_empty(site):
    def reader(*texts):
        return Double(lambda x: [texts[int(value)] for value in x[:, 0]], (None,), str)

    site.start(SHADOW, {1: reader("", "a", "", "007", "true"), 2: reader("", "a", "b", "7", "True")})
    records(site, [{"x": [value, value]} for value in range(5)])
    figures = site.figures(2, rows=5)
    assert (figures["disagreements"], figures["errors"], figures["max_difference"]) == (3, 0, None)


@pytest.mark.parametrize(("order", "classes"), [([1, 0], "ba"), ([0, 1, 1], "abc")])
def test_scores_in_other_places_are_compared_by_name_but_not_promoted(site, order, classes):
    moved = Double(lambda x: x[:, order], (None, len(order)), classes=[*classes])
    site.start(PROMOTE, {1: Double(lambda x: x, classes=["a", "b"]), 2: moved})
    records(site, [{"x": [value, -1]} for value in range(20)])
    until(lambda: site.states()[2] == "held")
    assert "other shapes or classes" in site.status(2)["reason"]
    assert site.status(2)["shadow"]["agreement"] == 1


@pytest.mark.parametrize(("task", "state"), [("classification", "default"), ("multilabel", "held")])
def test_several_labels_to_a_row_each_count(site, task, state):
    models = {n: Double(lambda x, n=n: np.tile([0.9, 0.4 * n], (len(x), 1)), classes="ab") for n in (1, 2)}
    site.start(PROMOTE.replace("{", f'{{ task = "{task}",'), models)
    records(site, [{"x": [value, value]} for value in range(20)])
    until(lambda: site.states()[2] == state)
    assert " of 20 distinct rows agree" in site.status(2)["reason"]


def test_structured_answers_are_compared(site):
    def entities(least):
        def find(x):
            return np.fromiter(
                ([{"word": "a", "score": float(v)}] * (v >= least) for v in x[:, 0].tolist()), object
            )

        return Double(find, (None,), "json")

    capture = Capture(site.folder / "captured", share=1, max_bytes=1 << 24)
    site.start(SHADOW, {1: entities(8), 2: entities(5)}, server={"capture": capture})
    records(site, [{"x": [value, value]} for value in range(10)])
    figures = site.figures(2, rows=10)
    assert (figures["disagreements"], figures["errors"]) == (3, 0)
    assert figures["differing_rows"][0]["shadow"] == {"y": [{"word": "a", "score": 7}]}


def test_a_version_that_agrees_on_enough_distinct_rows_takes_over(site):
    site.start(PROMOTE, {1: 2}, watch=True).put(2, 2)
    until(lambda: site.states().get(2) == "shadow")
    assert {site.answering(value=value % 19) for value in range(60)} == {1}
    assert site.figures(2, repeated=41)["rows"] == 19
    assert site.status(2)["reason"] == "19 of 20 distinct rows are compared"
    site.answering(value=19)
    until(lambda: site.states() == {1: "standby", 2: "default"})
    assert site.status(2)["reason"].startswith("promoted: 20 of 20 distinct rows agree")
    until(lambda: not any(endpoint.observers for endpoint in site.server.repository.available()))
    assert site.restart(watch=True).answering() == 2
    site.put(0, 2)
    site.write(PROMOTE.replace("= 1", "= 0"))  # going back by an edit must last too
    until(lambda: site.states() == {0: "default", 1: "standby", 2: "held"})


@pytest.mark.parametrize("watch", [True, False])
def test_going_further_back_does_not_bring_back_a_version_that_was_rolled_back(site, watch):
    site.start(PROMOTE.replace("= 1", "= 2"), {1: 2, 2: 2, 3: 2}, watch=watch)
    assert [site.act(action).json["default_version"] for action in ("promote", "rollback")] == ["3", "2"]
    (site.write if watch else site.restart)(PROMOTE)
    until(lambda: site.states() == {1: "default", 2: "held", 3: "held"})


@pytest.mark.parametrize(("rule", "state"), [("", "held"), ('output = "logits",', "default")])
def test_a_classifiers_other_outputs_count_too(site, rule, state):
    class Classifier(rowcall.Model):
        independence, classes = "independent", ("no", "yes")
        signature = Signature(
            [TensorSpec("x", "float32", (None, 2))],
            [TensorSpec("logits", "float32", (None, 2)), TensorSpec("embedding", "float32", (None, 4))],
        )

        def __init__(self, limit):
            self.limit = limit

        def run(self, inputs):
            return {"logits": inputs["x"], "embedding": np.tile(inputs["x"], 2).clip(max=self.limit)}

    site.start(PROMOTE.replace("{", "{" + rule), {1: Classifier(99), 2: Classifier(14)})
    records(site, [{"x": [value, 0]} for value in range(20)])
    until(lambda: site.states()[2] == state)
    if state == "held":
        figures = site.status(2)["shadow"]
        assert (figures["rows"], figures["disagreements"], figures["max_difference"]) == (20, 5, 5)


def test_one_that_differs_is_held_through_a_restart_until_its_files_are_replaced(site, caplog):
    site.start(PROMOTE, {1: 2, 2: 2, 3: 3})
    assert {site.answering() for _ in range(20)} == {1}
    until(lambda: site.states() == {1: "default", 2: "standby", 3: "held"})
    reason = "0 of 20 distinct rows agree, and min_agreement is 0.9"
    assert (site.status(3)["reason"], site.status(3)["shadow"]["rows"], reason in caplog.text) == (
        reason,
        20,
        True,
    )
    before = site.status(3)
    assert (site.restart(watch=True).answering(), site.status(3)) == (1, before)
    site.put(3, 2)
    until(lambda: site.answering() == 3)


def test_stored_evidence_is_read_whole(site):
    site.decisions.write_text(
        stored := Path(__file__).with_name("format_1_evidence.rollout.json").read_text()
    )
    evidence = json.loads(stored)["models"]["m"]["held"]["2"]["evidence"]
    assert site.start(PROMOTE, {1: 2, 2: 2}).status(2)["shadow"] == evidence


@pytest.mark.parametrize("run", [lambda x: int("456789x"), lambda x: x * 0 + 456789])
def test_stored_evidence_has_no_callers_data(site, run):
    capture = Capture(site.folder / "captured", share=1, max_bytes=1 << 24)
    site.start(PROMOTE, {1: 2, 2: Double(run)}, server={"capture": capture})
    records(site, [{"x": [value, value]} for value in range(1, 21)])
    until(lambda: site.states()[2] == "held")
    stored = json.loads(site.decisions.read_text())["models"]["m"]["held"]["2"]["evidence"]
    shown, kept = (
        str([each["error"], each["differing_rows"]]) for each in (site.status(2)["shadow"], stored)
    )
    assert "456789" in shown and "456789" not in kept


def test_evidence_for_one_model_does_not_count_for_its_replacement(site):
    site.start(PROMOTE, {1: 2, 2: 2}, watch=True)
    assert {site.answering() for _ in range(19)} == {1}
    site.figures(2, rows=19)
    site.put(2, 3)
    until(lambda: site.status(2)["shadow"]["rows"] == 0)
    site.answering()
    assert (site.figures(2, rows=1)["agreement"], site.states()[2]) == (0, "shadow")


@pytest.mark.parametrize(
    ("rule", "state"),
    [("", "held"), ("tolerance = 0.1,", "default"), ('task = "classification",', "default")],
)
def test_the_rule_says_what_agreement_means(site, rule, state):
    site.start(PROMOTE.replace("{", "{" + rule), {1: 2, 2: 2.1})
    assert {site.answering() for _ in range(20)} == {1}
    until(lambda: site.states()[2] == state)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Double(lambda x: int("secret")), "the model failed with ValueError"),
        (Double(lambda x: x, name="other"), "it refuses the inputs"),
        (Scaler(outputs="z"), "lacks one of the outputs"),
        (Double(lambda x: x[:, :1], (None, 1)), "other shapes"),
        (Double(lambda x: 2 * x[:, None], (None, 1, 2)), "other shapes"),
    ],
)
def test_one_that_fails_costs_callers_nothing_and_is_held(site, model, reason, caplog):
    site.start(PROMOTE, {1: 2, 2: model})
    assert {site.answering() for _ in range(5)} == {1}
    until(lambda: site.states()[2] == "held")
    assert reason in site.status(2)["reason"] and site.status(2)["shadow"]["errors"] > 0
    assert "secret" not in caplog.text + site.decisions.read_text()


def outcome(site, default, other, rule="", **form):
    site.start(
        f"default_version = 1\npromote = {{ {rule} rows = 1000 }}",
        {1: Double(default, **form), 2: Double(other, **form)},
    )
    records(site, [{"x": [value, value]} for value in range(1, 1001)])
    until(lambda: site.states()[2] != "shadow")
    return site.states()[2], site.status(2)["reason"]


RARE = {
    "scores": (lambda rare: np.where(rare[:, None], [0.1, 0.9], [0.9, 0.1]), {"classes": "ab"}),
    "labels": (
        lambda rare: np.where(rare[:, None], [0.9, 0.9], [0.9, 0.1]),
        {"classes": "ab", "rule": 'task = "multilabel",'},
    ),
    "texts": (lambda rare: np.where(rare, "fraud", "ok").tolist(), {"shape": (None,), "dtype": str}),
    "integers": (lambda rare: rare.astype(int), {"shape": (None,), "dtype": "int64"}),
    "floats": (lambda rare: rare.astype("f"), {"shape": (None,)}),
}


@pytest.mark.parametrize(
    ("form", "ours", "theirs", "reason"),
    [
        *((form, 2, 0, "never gives a class") for form in RARE),
        ("scores", 10, 2, "only 2 of the 10"),
        ("scores", 1, 9, "only 1 of the 9"),
        ("scores", 50, 49, "promoted"),
    ],
)
def test_each_class_must_agree(site, form, ours, theirs, reason):
    answer, options = RARE[form]
    state, said = outcome(
        site, lambda x: answer(x[:, 0] <= ours), lambda x: answer(x[:, 0] <= theirs), **options
    )
    assert (state, reason in said) == ("default" if reason == "promoted" else "held", True), said


@pytest.mark.parametrize(("factor", "state"), [(-1, "held"), (1.01, "held"), (1 + 1e-6, "default")])
def test_a_column_of_small_values_is_judged_on_its_own_scale(site, factor, state):
    assert outcome(site, lambda x: x * [5, 1e-9], lambda x: x * [5, factor * 1e-9])[0] == state


def test_rounding_near_zero_is_no_disagreement(site):
    def mostly_zero(x):
        return np.maximum(x % 4 - 2, 0) / 100

    assert outcome(site, mostly_zero, lambda x: mostly_zero(x) + 1e-9)[0] == "default"
