import pickle
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from rowcall.errors import InvalidInput
from rowcall.metrics import Evaluation, Options
from tests.metrics.harness import evaluate, specs_of, text


@pytest.mark.parametrize("k", [1, 5, 100])
@pytest.mark.parametrize("weighted", [False, True])
def test_graded_rows_in_any_order_with_ties(k, weighted):
    random = np.random.default_rng(k)
    grades = random.choice([0, 0, 0.3, 1, 3], (30, 20)) * (np.arange(30) > 1)[:, None]
    scores, weights = (
        (grades + random.normal(size=grades.shape)).round(),
        random.random(30) if weighted else None,
    )
    order = random.permutation(600)
    report = evaluate(
        scores.ravel()[order],
        grades.ravel()[order],
        [f"ndcg@{k}"],
        queries=order // 20,
        weights=weights[order // 20] if weighted else None,
    )
    assert report[f"ndcg@{k}"] == pytest.approx(
        sk.ndcg_score(grades, scores, k=k, sample_weight=weights), abs=1e-12
    )
    assert "2 of 30 queries count as 0" in report.notes[-1]


def test_with_one_relevant_row_a_query_mrr_and_recall_are_scikit_learns():
    random = np.random.default_rng(0)
    scores, right = random.normal(size=(40, 8)), random.integers(0, 8, 40)
    grades = np.eye(8)[right]
    report = evaluate(scores.ravel(), grades.ravel(), ["mrr@8", "recall@3"], queries=np.arange(320) // 8)
    assert report["mrr@8"] == pytest.approx(sk.label_ranking_average_precision_score(grades, scores))
    assert report["recall@3"] == pytest.approx(sk.top_k_accuracy_score(right, scores, k=3, labels=range(8)))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=5), st.integers(1, 5))
def test_ties_give_the_mean_over_all_their_orders(rows, k):
    rows = [*rows, (1, 1)]
    orders = [sorted(order, key=lambda row: -row[0]) for order in permutations(rows)]
    hits = np.array([[grade > 0 for _, grade in order] for order in orders])
    first = hits.argmax(axis=1) + 1
    scores, grades = np.array(rows, float).T
    report = evaluate(scores, grades, [f"mrr@{k}", f"recall@{k}"], queries=[7] * len(rows), batch=2)
    assert report[f"mrr@{k}"] == pytest.approx(((first <= k) / first).mean())
    assert report[f"recall@{k}"] == pytest.approx(hits[:, :k].sum(axis=1).mean() / hits[0].sum())


def test_a_classifier_ranks_by_its_second_class():
    tiny = np.array([[1, 1e-40], [1, 1e-30]])
    assert evaluate(tiny, [0, 2], queries=[1, 1])["ndcg@10"] == 1
    assert evaluate(np.array([[9.0, 5], [0, 1]]), [0, 2], queries=[1, 1], batch=1)["mrr@10"] == 1


@pytest.mark.parametrize("tied", [False, True])
def test_memory_is_bounded_by_k_for_each_query(tied):
    random = np.random.default_rng(0)
    evaluation = Evaluation(specs_of({"y": np.zeros(1)}), None, Options(query="q"))
    for _ in range(100):
        scores = random.random(1000) * (not tied)
        evaluation.update({"y": scores}, random.random(1000), queries=random.integers(0, 20, 1000))
        ((tally,),) = (cell.by_key.values() for cell in evaluation._cells.values())
        assert sum(len(blocks.key) for parts in tally._parts for blocks in parts) < 4000
    assert len(pickle.dumps(evaluation)) < 25_000


@pytest.mark.parametrize(
    ("outputs", "labels", "options", "words"),
    [
        ([0.5, 1], [1, -1], {}, "a grade of relevance from 0"),
        ([0.5, np.nan], [1, 0], {}, "finite scores"),
        ([0.5, 1], [1, 0], {"queries": text("a", None)}, "column 'q': expected a query, got none"),
        ([0.5, 1], [1, 0], {"weights": [1, 2]}, "one weight for all the rows of a query, got several in 'a'"),
        ([0.5, 1], [1, 0], {"metrics": ["accuracy"]}, "query= needs one of"),
        ([0.5, 1], [1, 0], {"metrics": ["mrr@3"], "queries": None}, "name their column with query="),
        (np.eye(3)[:2], [1, 0], {}, "a score for each row"),
    ],
)
def test_wrong_calls(outputs, labels, options, words):
    with pytest.raises(InvalidInput, match=words):
        evaluate(outputs, labels, **{"queries": text("a", "a")} | options)


def test_no_relevant_row_at_all_is_undefined():
    assert "above 0" in evaluate([0.5, 1], [0, 0], queries=[1, 1]).undefined["mrr@10"]
