"""Estimators around other estimators: their columns are found, and they run once."""

from itertools import cycle, product

import catboost
import imblearn.ensemble
import imblearn.pipeline
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from imblearn.over_sampling import RandomOverSampler
from sklearn import discriminant_analysis, ensemble, linear_model, metrics, neighbors, svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    HalvingGridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler, TargetEncoder
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier
from sklearn.tree import DecisionTreeClassifier

import rowcall
from rowcall.backends.sklearn.columns import steps_of
from rowcall.models.model import call

_random = np.random.default_rng(0)
PLAIN = pd.DataFrame(
    {
        "amount": _random.normal(size=240),
        "plan": _random.choice(["pro", "free", "team"], 240),
        "shop": _random.choice([30, 10, 20], 240),
    }
)
TYPED = PLAIN.astype({"plan": "category", "shop": "category"})
SCORE = PLAIN["amount"] + 2 * (PLAIN["plan"] == "pro") + 2 * (PLAIN["shop"] == 20) + _random.normal(size=240)
Y = (SCORE > 1.5).astype(int)
CAT = {"iterations": 5, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
LGB = {"n_estimators": 5, "verbose": -1, "n_jobs": 1, "min_child_samples": 5, "min_data_per_group": 5}


def boosted(library, kind):
    """An estimator that takes categories, and the table that it needs."""
    if library == "catboost":
        return getattr(catboost, f"CatBoost{kind}")(**CAT, cat_features=("plan", "shop")), PLAIN
    if library == "xgboost":
        return getattr(xgboost, f"XGB{kind}")(n_estimators=5, n_jobs=1, enable_categorical=True), TYPED
    if library == "lightgbm":
        return getattr(lightgbm, f"LGBM{kind}")(**LGB), TYPED
    histograms = getattr(ensemble, f"HistGradientBoosting{kind}")(max_iter=3)
    if library == "histograms":
        return histograms, TYPED
    encoder = make_column_transformer((TargetEncoder(cv=2), ["plan", "shop"]), remainder="passthrough")
    return make_pipeline(encoder, histograms), PLAIN


def profit(truth, label):
    return (truth == label).mean()


def two_halves():
    halves = (make_column_transformer(("passthrough", names)) for names in (["shop"], ["amount", "plan"]))
    return make_union(*(half.set_params(verbose_feature_names_out=False) for half in halves))


AROUND = {
    "calibrated": lambda inner, rows: CalibratedClassifierCV(inner, cv=2),
    "frozen": lambda inner, rows: CalibratedClassifierCV(FrozenEstimator(inner.fit(rows, Y))),
    "fixed": lambda inner, rows: FixedThresholdClassifier(inner, threshold=0.45),
    "tuned": lambda inner, rows: TunedThresholdClassifierCV(inner, scoring=metrics.make_scorer(profit), cv=2),
    "voting": lambda inner, rows: ensemble.VotingClassifier([("a", inner), ("b", "drop")], voting="soft"),
    "stacking": lambda inner, rows: ensemble.StackingClassifier([("a", inner)], cv=2),
    "search": lambda inner, rows: GridSearchCV(inner, {}, cv=2),
    "halving": lambda inner, rows: HalvingGridSearchCV(inner, {}, cv=2),
    "sampled": lambda inner, rows: CalibratedClassifierCV(
        imblearn.pipeline.make_pipeline(RandomOverSampler(random_state=0), inner), cv=2
    ),
    "target": lambda inner, rows: TransformedTargetRegressor(inner, func=np.log1p, inverse_func=np.expm1),
    "union": lambda inner, rows: make_pipeline(
        two_halves().set_params(verbose_feature_names_out=False).set_output(transform="pandas"), inner
    ),
}
LIBRARIES = ["xgboost", "lightgbm", "histograms", "pipeline"]


@pytest.mark.parametrize(
    ("around", "library"), [*product(AROUND, ["catboost"]), *zip([*AROUND] * 2, cycle(LIBRARIES))]
)
def test_columns_and_categories_are_found_through_wrappers(around, library, tmp_path):
    inner, rows = boosted(library, "Regressor" if around == "target" else "Classifier")
    fitted = AROUND[around](inner, rows).fit(rows, Y)
    joblib.dump(fitted, tmp_path / "m.joblib")
    model = rowcall.load(tmp_path / "m.joblib", optimize="off")
    assert model.fingerprint and model.thread_safe and model.independence == "independent"
    got = call(model, model.signature.check(PLAIN[::-1][["shop", "plan", "amount"]]))
    np.testing.assert_array_equal(next(iter(got.values())), fitted.predict(rows)[::-1])
    if around != "target":
        np.testing.assert_array_equal(got["probabilities"], fitted.predict_proba(rows)[::-1])
    with pytest.raises(rowcall.InvalidInput, match="knows the category 'pro'"):
        call(model, model.signature.check([{"amount": 1, "plan": "pro ", "shop": 10}]))


def test_a_selector_with_pandas_output_passes_categories_on():
    selector = SelectFromModel(boosted("lightgbm", "Classifier")[0], threshold=0).set_output(
        transform="pandas"
    )
    fitted = make_pipeline(selector, boosted("xgboost", "Classifier")[0]).fit(TYPED, Y)
    got = rowcall.predict(rowcall.load(fitted, optimize="off"), PLAIN)
    assert got["label"].tolist() == fitted.predict(TYPED).tolist()


NUMBERS = np.c_[PLAIN["amount"], PLAIN["plan"] == "pro", PLAIN["shop"] / 10].round()  # many rows tie
TWO, THREE = np.where(Y, "yes", "no").astype(object), np.digitize(SCORE, [0.5, 2]) + 5
LINEAR, TREE = linear_model.LogisticRegression(), DecisionTreeClassifier(max_depth=3, random_state=0)
ONCE = [
    CalibratedClassifierCV(TREE, cv=2, method="isotonic"),
    ensemble.VotingClassifier([("a", LINEAR), ("b", TREE)], voting="soft", weights=[1, 2]),
    ensemble.StackingClassifier([("a", TREE)], cv=2),
    ensemble.AdaBoostClassifier(n_estimators=3),
    imblearn.ensemble.BalancedRandomForestClassifier(3),
    GridSearchCV(make_pipeline(StandardScaler(), LINEAR), {}, cv=2),
    RFE(LINEAR, n_features_to_select=2),
    SelfTrainingClassifier(LINEAR),
    OneVsRestClassifier(LINEAR),
    LabelSpreading(),
    GaussianNB(),
    TREE,
    neighbors.KNeighborsClassifier(4),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    discriminant_analysis.QuadraticDiscriminantAnalysis(reg_param=0.1),
    linear_model.RidgeClassifier(),
    linear_model.SGDClassifier(loss="modified_huber", random_state=0),
    catboost.CatBoostClassifier(**CAT),
]
ONCE_FOR_TWO = [
    FixedThresholdClassifier(LINEAR, threshold=0.2),
    FixedThresholdClassifier(TREE, threshold=1.0, pos_label="no"),
    TunedThresholdClassifierCV(TREE, scoring=metrics.make_scorer(metrics.f1_score, pos_label="no"), cv=2),
    FixedThresholdClassifier(svm.LinearSVC(), threshold=0.3, pos_label="no"),
    FixedThresholdClassifier(svm.LinearSVC()),
    svm.SVC(),
    svm.OneClassSVM(),
    ensemble.IsolationForest(n_estimators=5),
    neighbors.LocalOutlierFactor(novelty=True),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("estimator", "target"),
    [(each, TWO) for each in ONCE + ONCE_FOR_TWO] + [(each, THREE) for each in ONCE],
    ids=lambda value: type(value).__name__,
)
def test_only_rows_in_doubt_run_again_for_their_label(estimator, target, monkeypatch):
    fitted = make_pipeline(FunctionTransformer(), clone(estimator)).fit(NUMBERS, target)
    model, expected, asked = rowcall.load(fitted, optimize="off"), fitted.predict(NUMBERS).ravel(), []
    own = type(last := steps_of(fitted)[-1]).predict
    monkeypatch.setattr(type(last), "predict", lambda self, rows: asked.append(len(rows)) or own(self, rows))
    assert call(model, {"X": NUMBERS})["label"].tolist() == expected.tolist()
    assert sum(asked) < len(NUMBERS) / 2


def test_a_label_that_does_not_follow_from_the_probabilities_is_the_estimators_own():
    scaled = make_pipeline(StandardScaler(copy=False), LINEAR)  # it would scale the same table twice
    fitted = FixedThresholdClassifier(scaled, threshold=1, response_method="decision_function")
    expected = fitted.fit(NUMBERS.copy(), TWO).predict(NUMBERS.copy())
    assert call(rowcall.load(fitted, optimize="off"), {"X": NUMBERS})["label"].tolist() == expected.tolist()
