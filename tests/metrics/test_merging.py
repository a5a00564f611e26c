import json
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics as sk

from rowcall.metrics import Comparison, Evaluation, Options
from rowcall.metrics.accumulators import curves, points, tallies
from rowcall.metrics.accumulators.sums import ExactSum, square_terms, sums_by_index
from rowcall.tensors import take_rows
from tests.metrics.harness import evaluate, specs_of

ROWS = 120
SCORED = ["accuracy", "top2", "log_loss", "f1", "f1_weighted", "confusion", "roc_auc", "average_precision"]
SCORED += ["brier", "mcc", "balanced_accuracy", "calibration_error"]
RANKED = ["ndcg@3", "mrr@3", "recall@3", "ndcg@50"]


def case(name, rng):
    """Outputs, labels and metrics. In the late cases a row or a few decide the reading."""
    z, y = rng.normal(size=(ROWS, 12)) * 3, rng.integers(0, 12, ROWS)
    p, odd = special.softmax(z, axis=1).astype(np.float32), np.arange(ROWS) == 77
    return {
        "logits": ({"y": z.astype(np.float32)}, y, [*SCORED, "ndcg@4"]),
        "wide logits": ({"y": rng.normal(size=(ROWS, 300))}, y, ["log_loss", "top5"]),
        "tied": ({"y": np.round(z[:, :3] / 3)}, y % 3, [*SCORED, "ndcg@2"]),
        "probabilities": ({"y": p}, y, SCORED),
        "late logits": ({"y": np.where(odd[:, None], z, p * (1 - (y[:, None] > 3) / 2))}, y, SCORED),
        "late logit": ({"y": np.where(np.arange(ROWS) >= 105, -2, p[:, 0])}, y % 2, None),
        "late regression": ({"y": p[:, 0]}, np.where(odd, 0.5, y % 2), None),
        "two classes": ({"y": p[:, 0]}, y % 2, ["thresholds", "calibration_error", "precision", "brier"]),
        "multi-label": (
            {"y": z[:, :4]},
            z[:, 4:8] > 0,
            ["hamming_loss", "f1", "f1_samples", "roc_auc", "log_loss"],
        ),
        "ranking": ({"y": np.round(z[:, 0] / 2)}, z[:, 1].clip(0), RANKED),
        "late ranking": ({"y": np.where(odd[:, None], 3, np.c_[1 - p[:, 0], p[:, 0]])}, y % 3, RANKED),
        "percentages": ({"y": z[:, :2]}, z[:, 2:4], ["mape", "mse", "r2"]),
        "labels only": ({"y": (y % 5).astype(str).astype(object)}, rng.integers(0, 6, ROWS), None),
        "regression": ({"y": z[:, :9] + 1e6}, z[:, 3:] * 10.0 ** rng.integers(-9, 9, (ROWS, 9)), None),
    }[name]


def sharded(make, update, rng):
    """Shuffled rows in batches of any size, in shards that may be empty, pickled and merged in any tree."""
    shards = [make() for _ in range(rng.integers(1, 7))]
    cuts = np.sort(rng.integers(0, ROWS + 1, rng.integers(0, 12)))
    for rows in np.split(rng.permutation(ROWS), np.sort([*cuts, 1])):
        update(shards[rng.integers(len(shards))], rows)
    while len(shards) > 1:
        one, other = (pickle.loads(pickle.dumps(shards.pop(rng.integers(len(shards))))) for _ in range(2))
        shards.append(one.merge(other))
    return shards[0].report()


def whole(make, update):
    accumulator = make()
    update(accumulator, np.arange(ROWS))
    return accumulator.report()


CASES = ["logits", "wide logits", "tied", "probabilities", "late logits", "late logit", "late regression"]
CASES += ["labels only", "regression", "two classes", "multi-label", "ranking", "late ranking", "percentages"]


def roles_of(name, rng, weighted):
    """Options, and each row's group, weight and query. The weights span more than a curve's limbs hold."""
    queries = rng.integers(0, 9, ROWS) if "ranking" in name else np.arange(ROWS)
    weights = rng.random(ROWS) * rng.choice([0, 1e-45, 1e-12, 1, 1, 1e9], ROWS)
    roles = {"groups": rng.integers(0, 2, (ROWS, rng.integers(1, 3)))}
    roles |= {"weights": weights[queries]} if weighted else {}
    roles |= {"queries": queries} if "ranking" in name else {}
    return {"weight": "w" if weighted else None, "query": "q" if "queries" in roles else None}, roles


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("weighted", [False, True])
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32), limit=st.sampled_from([9, 1000]))
def test_any_sharding_gives_the_same_bits(name, weighted, seed, limit):
    rng = np.random.default_rng(seed)
    outputs, labels, metrics = case(name, rng)
    options, roles = roles_of(name, rng, weighted)

    def make():
        return Evaluation(specs_of(outputs), None, Options(metrics=metrics, **options), page=True)

    def update(evaluation, rows):
        for dataset, part in (("even", rows[rows % 2 == 0]), ("odd", rows[rows % 2 == 1])):
            batch = take_rows(outputs, part)
            evaluation.update(batch, labels[part], dataset=dataset, positions=part, **take_rows(roles, part))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tallies, "exact_limit", lambda _: limit)
        patch.setattr(points, "MOST_POINTS", limit)
        expected, got = whole(make, update), sharded(make, update, rng)
    assert json.dumps(got.to_dict()) == json.dumps(expected.to_dict())
    assert got == expected  # The figures and the worst rows too.
    assert [part.rows for part in got.datasets.values()] == [ROWS / 2] * 2


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32), labelled=st.booleans())
def test_any_sharding_of_a_comparison(name, seed, labelled):
    rng = np.random.default_rng(seed)
    (a, labels, metrics), (b, _, _) = case(name, rng), case(name, rng)
    options, roles = roles_of(name if labelled else "", rng, weighted=labelled and seed % 2)
    metrics = metrics and rng.permutation(metrics).tolist()  # the first one is tested
    options = Options(metrics=metrics, **options) if labelled else None

    def make():
        return Comparison(specs_of(a), specs_of(b), options=options, labelled=labelled)

    def update(comparison, rows):
        truth = labels[rows] if labelled else None
        comparison.update(
            take_rows(a, rows), take_rows(b, rows), truth, positions=rows, **take_rows(roles, rows)
        )

    got, expected = sharded(make, update, rng), whole(make, update)
    assert (json.dumps(got.to_dict()), got.tables()) == (json.dumps(expected.to_dict()), expected.tables())


@pytest.mark.parametrize("metric", ["roc_auc", "average_precision", "f1", "accuracy", "log_loss", "ndcg@3"])
@pytest.mark.parametrize("limit", [40, 1000])
def test_any_sharding_of_a_weighted_test(metric, limit, monkeypatch):
    monkeypatch.setattr(tallies, "exact_limit", lambda _: limit)
    rng = np.random.default_rng(limit)
    y, queries = rng.integers(0, 2, ROWS), rng.integers(0, 9, ROWS)
    a, b = ({"y": special.expit(rng.normal(size=ROWS) + skill * (y - 0.5))} for skill in (0, 2))
    roles = {"weights": rng.random(9)[queries]} | ({"queries": queries} if "@" in metric else {})
    options = Options(metrics=[metric], weight="w", query="q" if "@" in metric else None)

    def make():
        return Comparison(specs_of(a), specs_of(b), options=options, labelled=True)

    def update(comparison, rows):
        comparison.update(take_rows(a, rows), take_rows(b, rows), y[rows], **take_rows(roles, rows))

    test = whole(make, update).test
    assert (sharded(make, update, rng).test, 0 < test.p_value < 1) == (test, True)


@pytest.mark.parametrize("width", [3, 64, 65, 20_000])
def test_a_row_alone_has_the_loss_that_it_has_in_company(width):
    logits = np.asfortranarray(np.random.default_rng(0).normal(size=(30, width)))
    alone, together = (
        evaluate(logits, [1] * 30, ["log_loss"], groups=np.arange(30), batch=n) for n in (1, 30)
    )
    assert alone == together


def test_merging_and_reporting_leave_the_parts_usable():
    outputs, labels, metrics = case("probabilities", np.random.default_rng(0))
    first, second = (Evaluation(specs_of(outputs), None, Options(metrics=metrics)) for _ in range(2))
    second.update(outputs, labels)
    before = second.report()
    first.merge(second).report()
    first.update(outputs, labels[::-1])
    assert second.report() == before
    assert first.report().rows == 2 * ROWS


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=40), st.integers(0, 40))
def test_sums_are_exact(values, cut):
    first, second = ExactSum(), ExactSum()
    first.add(np.array(values[:cut]))
    second.add(np.array(values[cut:]))
    first.merge(second)
    assert first.totals() == [sum(map(Fraction, values))]


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(0, 1e70)), min_size=1, max_size=20))
def test_sums_by_index_are_exact(pairs):
    indices, values = map(np.array, zip(*pairs, strict=True))
    assert sums_by_index(indices, values, 3) == [
        sum(Fraction(v) for i, v in pairs if i == n) for n in range(3)
    ]


def test_a_sum_of_many_largest_mantissas_does_not_overflow():
    total, value = ExactSum(), np.nextafter(2, 0)
    total.add(np.full(2**16 - 1, value))
    assert total.totals() == [Fraction(value) * (2**16 - 1)]


@given(st.floats(1e-100, 1e100))
def test_squares_are_exact(value):
    assert sum(map(Fraction, square_terms(np.array([value]))[0])) == Fraction(value) ** 2


@pytest.mark.parametrize("sharpness", [1, 8])
@pytest.mark.parametrize("squash", [np.positive, special.expit])
def test_past_the_limit_memory_is_bounded_and_the_bound_holds(monkeypatch, sharpness, squash):
    monkeypatch.setattr(tallies, "exact_limit", lambda _: 1000)
    rng = np.random.default_rng(1)
    y = rng.integers(0, 2, 60_000)
    scores = squash((rng.normal(size=len(y)) + y - 0.5) * sharpness)
    options = Options(metrics=["roc_auc", "average_precision"])
    evaluation = Evaluation(specs_of({"y": scores}), None, options)
    for rows in np.split(np.arange(len(y)), 100):
        evaluation.update({"y": scores[rows]}, y[rows])
    assert len(pickle.dumps(evaluation)) < 80_000
    report = evaluation.report()
    for name, exact in (("roc_auc", sk.roc_auc_score), ("average_precision", sk.average_precision_score)):
        assert 0 < abs(report[name] - exact(y, scores)) <= report.error_bounds[name] < 0.01
    assert any("may be off by up to" in note for note in report.notes)


@pytest.mark.parametrize(("distinct", "exact"), [(50, True), (51, False)])
def test_the_limit_counts_distinct_scores(distinct, exact):
    curve = curves.Curve(50)
    for side in (True, False, True):
        curve.add(curves.score_keys(np.linspace(-1, 1, distinct)), np.full(distinct, side))
    assert (curve.roc_auc()[1] == 0) == exact
