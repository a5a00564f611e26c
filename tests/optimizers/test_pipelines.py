"""The steps and the estimators around a model, on the kernel, against scikit-learn."""

import asyncio
import pickle

import lightgbm as lgb
import numpy as np
import pytest
import sklearn
import xgboost as xgb
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from sklearn import ensemble, linear_model, svm
from sklearn import feature_selection as select
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import NMF, PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, RandomizedSearchCV, TunedThresholdClassifierCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline, make_union

import rowcall
from rowcall.cli.inspect import lines_of
from rowcall.models.description import describe
from rowcall.models.model import verdict_of
from rowcall.optimizers.tabular import steps as step_readers
from tests.optimizers.tables import (
    FEW,
    HIST,
    LGB,
    NUMBERS,
    WORDS,
    XGB,
    answered,
    assert_as_library,
    cases,
    columns,
    converted,
    imputed,
    inputs_of,
    is_doubtful,
    numbers,
    one_hot,
    ordinal,
    table,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def light(**options):
    """It compares float64, so it shows a feature's last bit."""
    return lgb.LGBMClassifier(**LGB | options)


def forest():
    return ensemble.RandomForestClassifier(max_depth=4, **FEW)


def logistic():
    return linear_model.LogisticRegression(max_iter=20)


def prepared(*later):
    return make_pipeline(columns(imputed(pre.StandardScaler()), one_hot()), *later)


def new_rows(task=2):
    rows = table(task, seed=1)[0]
    rows.loc[::7, "shop"], rows.loc[::9, "floor"], rows.loc[::5, "a"] = "new", 15, 0.0
    return rows


def check(estimator, rows, *, exact, least=0.9, within=1e-9, whole=True, **options):
    model = pickle.loads(pickle.dumps(converted(estimator, whole, **options)))
    outputs, kept = answered(model, inputs_of(model, rows), least)
    assert_as_library(outputs, estimator, rows.iloc[kept], exact, within)
    return model


NUMERIC_STEPS = [
    pre.StandardScaler(),
    pre.MinMaxScaler(clip=True),
    pre.RobustScaler(),
    pre.Binarizer(threshold=0.1),
    pre.PowerTransformer(),
    make_pipeline(
        pre.FunctionTransformer(np.exp2), pre.MinMaxScaler((1, 9), clip=True), pre.PowerTransformer("box-cox")
    ),
    pre.KBinsDiscretizer(4, encode="ordinal"),
    pre.KBinsDiscretizer(4, strategy="uniform"),
    pre.KBinsDiscretizer(3, encode="onehot-dense", dtype=np.float32),
    make_pipeline(pre.FunctionTransformer(np.abs), pre.FunctionTransformer(np.log1p, validate=True)),
    select.SelectKBest(k=2),
    make_pipeline(pre.FunctionTransformer(np.tanh), select.VarianceThreshold(0.01)),
    select.SelectFromModel(forest(), max_features=2),
    select.RFE(logistic(), n_features_to_select=3),
    make_union(pre.StandardScaler(), "passthrough", "drop", pre.Binarizer()),
]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("step", NUMERIC_STEPS, ids=lambda step: type(step).__name__)
def test_steps_give_the_librarys_features(step, dtype):
    (x, y), rows = numbers(2, gaps=True), numbers(2, gaps=True, seed=1)[0]
    x, rows = (each.astype(dtype) / dtype([1, 1000, 1, 1]) for each in (x, rows))
    pipeline = make_pipeline(SimpleImputer(), step, logistic()).fit(x, y)
    for edges in getattr(step, "bin_edges_", [])[:1]:
        rows[: len(edges), 0] = edges
    model, right = converted(pipeline), pipeline[:-1].transform(rows)
    by_name = {f"x{n}": column for n, column in enumerate(rows.T)}
    inputs = model.signature.check(rows if len(model.signature.inputs) == 1 else by_name)
    own = model.form_for(inputs).columns
    ((slots, doubtful),) = own.blocks(inputs, len(rows))
    right = right.toarray() if hasattr(right, "toarray") else right
    np.testing.assert_array_equal(slots[: right.shape[1]].T, right)
    assert not doubtful.any()
    outputs, kept = answered(model, inputs)
    assert_as_library(
        outputs, pipeline, rows[kept], exact=False, within=1e-5 if right.dtype == np.float32 else 1e-9
    )


@pytest.mark.parametrize(
    ("step", "value"),
    cases(
        (pre.Binarizer(threshold=2), np.nan),
        (pre.KBinsDiscretizer(3), np.nan),
        (pre.KBinsDiscretizer(3, encode="ordinal"), np.inf),
        (pre.PowerTransformer("box-cox"), 0),
        (select.SelectKBest(k=1), np.nan),
        (make_pipeline(pre.FunctionTransformer(np.log), pre.MinMaxScaler(clip=True)), 0),
    ),
)
def test_a_value_that_a_step_refuses_gets_its_error(step, value):
    x, y = numbers(2)
    x = np.abs(x[:, :3]) + 1
    model, x[1, 2] = converted(make_pipeline(step, light()).fit(x, y)), value
    assert is_doubtful(model, {"X": x[:2]}) == [False, True]
    with pytest.raises(rowcall.InvalidInput):
        model.run({"X": x[:2]})


@pytest.mark.parametrize("task", [2, 3])
@pytest.mark.parametrize(
    ("last", "steps"),
    cases(
        (light(), [columns("passthrough", pre.TargetEncoder())]),
        (forest(), [columns(imputed(), one_hot()), select.SelectKBest(k=9)]),
        (
            xgb.XGBClassifier(**XGB),
            [columns(imputed(), one_hot()), pre.MaxAbsScaler(), select.SelectKBest(k=20)],
        ),
        (
            light(),
            [
                columns(imputed(pre.PowerTransformer()), one_hot(sparse_output=False)).set_output(
                    transform="pandas"
                )
            ],
        ),
        (light(), [make_union(columns("passthrough", "drop"), columns("drop", pre.TargetEncoder()))]),
        (ensemble.IsolationForest(max_features=0.6, **FEW), [columns("passthrough", ordinal())]),
        (ensemble.IsolationForest(contamination=0.1, **FEW), [columns(imputed(), one_hot())]),
    ),
)
def test_encoders_and_selectors(last, steps, task):
    check(
        make_pipeline(*steps, last).fit(*table(task)),
        new_rows(task),
        exact=not hasattr(last, "contamination"),
    )


@pytest.mark.parametrize(
    "booster", [light(min_data_per_group=2), xgb.XGBClassifier(enable_categorical=True, **XGB)]
)
def test_a_booster_takes_categories_that_a_step_passes_on(booster):
    frame, y = table(2)
    frame = frame.astype(dict.fromkeys(WORDS, "category"))
    steps = make_column_transformer((pre.StandardScaler(), NUMBERS), ("passthrough", WORDS))
    check(make_pipeline(steps.set_output(transform="pandas"), booster).fit(frame, y), frame, exact=True)


def calibrated(estimator, method, **options):
    return CalibratedClassifierCV(estimator, method=method, cv=2, **options)


def members(*more):
    return [("forest", forest()), ("boost", xgb.XGBClassifier(**XGB)), *(("more", each) for each in more)]


@pytest.mark.parametrize("task", [2, 3])
@pytest.mark.parametrize(
    ("estimator", "exact"),
    cases(
        *(
            (calibrated(prepared(xgb.XGBClassifier(**XGB)), m), True)
            for m in ("sigmoid", "isotonic", "temperature")
        ),
        *((prepared(calibrated(light(), m, ensemble=False)), True) for m in ("isotonic", "temperature")),
        (prepared(calibrated(forest(), "isotonic")), True),
        (prepared(calibrated(logistic(), "isotonic")), False),
        (prepared(calibrated(svm.LinearSVC(), "sigmoid")), False),
        (prepared(ensemble.VotingClassifier(members(light()), voting="soft", weights=[1, 2, 0.3])), True),
        (prepared(ensemble.VotingClassifier(members(logistic()), weights=[1, 2, 1])), True),
        (
            ensemble.VotingClassifier(
                [("a", prepared(logistic())), ("b", "drop"), ("c", prepared(light()))], voting="soft"
            ),
            False,
        ),
        (prepared(ensemble.StackingClassifier(members(svm.LinearSVC()), cv=2)), False),
        (prepared(ensemble.StackingClassifier(members(logistic()), light(), cv=2, passthrough=True)), True),
        (make_sampling_pipeline(columns(imputed(), one_hot()), SMOTE(random_state=0), light()), True),
        (RandomizedSearchCV(prepared(forest()), {"randomforestclassifier__max_depth": [2]}, cv=2), True),
    ),
)
def test_estimators_around_classifiers(estimator, exact, task):
    frame, y = table(task)
    check(
        estimator.fit(frame, np.array(["c", "a", "b"])[y] if "XGB" not in str(estimator) else y),
        new_rows(task),
        exact=exact,
        least=0.8,
        within=1e-7,
    )


def test_a_frozen_model_and_a_frozen_step():
    frame, y = table(2)
    inner = make_pipeline(FrozenEstimator(columns(imputed(), one_hot()).fit(frame)), light()).fit(frame, y)
    check(calibrated(FrozenEstimator(inner), "isotonic").fit(*table(2, seed=2)), new_rows(), exact=True)


@pytest.mark.parametrize(
    "estimator",
    [
        FixedThresholdClassifier(prepared(forest()), threshold=0.2),
        FixedThresholdClassifier(prepared(ensemble.RandomForestClassifier(2, random_state=0))),  # with ties
        FixedThresholdClassifier(prepared(logistic()), threshold=0.8, pos_label="no"),
        FixedThresholdClassifier(prepared(svm.LinearSVC()), threshold=0.5, pos_label="no"),
        TunedThresholdClassifierCV(calibrated(prepared(light()), "isotonic"), cv=2, thresholds=9),
        ensemble.VotingClassifier([("a", FixedThresholdClassifier(prepared(light()), threshold=0.4))]),
    ],
)
def test_thresholds(estimator):
    frame, y = table(2)
    check(estimator.fit(frame, np.array(["no", "yes"])[y]), new_rows(), exact=False)


def regressors():
    return [("a", linear_model.Ridge()), ("b", xgb.XGBRegressor(**XGB)), ("c", lgb.LGBMRegressor(**LGB))]


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.PoissonRegressor(),
        linear_model.GammaRegressor(),
        linear_model.TweedieRegressor(power=1.5),
        linear_model.TweedieRegressor(power=0),
        ensemble.VotingRegressor(regressors(), weights=[1, 2, 3]),
        ensemble.StackingRegressor(regressors(), cv=2),
        TransformedTargetRegressor(xgb.XGBRegressor(**XGB), func=np.log1p, inverse_func=np.expm1),
        TransformedTargetRegressor(linear_model.Ridge(), transformer=pre.QuantileTransformer(n_quantiles=9)),
        TransformedTargetRegressor(linear_model.Ridge()),
    ],
)
def test_regressors(estimator):
    check(prepared(estimator).fit(*table(1)), new_rows(1), exact=False, within=1e-7)


def with_ratio(frame):
    return frame.assign(ratio=frame.a / frame.b, shop=frame.shop.str.upper())


def as_categories(frame):
    return frame.astype(dict.fromkeys(WORDS, "category"))


def quantiles():
    return imputed(pre.QuantileTransformer(n_quantiles=9))


@pytest.mark.parametrize(
    ("estimator", "name"),
    cases(
        (make_pipeline(columns(quantiles(), one_hot()), logistic()), "QuantileTransformer"),
        (
            make_pipeline(
                columns(quantiles(), ordinal()),
                ensemble.HistGradientBoostingClassifier(categorical_features=[3, 4], **HIST),
            ),
            "QuantileTransformer",
        ),
        (
            make_pipeline(columns(quantiles(), pre.TargetEncoder()), pre.StandardScaler(), light()),
            "QuantileTransformer",
        ),
        (make_pipeline(columns(imputed(), ordinal()), PCA(3), pre.StandardScaler(), logistic()), "PCA"),
        (make_pipeline(columns(imputed(), one_hot()), PCA(3), forest()), "PCA"),
        (
            make_pipeline(
                columns(imputed(), ordinal()), make_union(KMeans(2, random_state=0), pre.Binarizer()), light()
            ),
            "KMeans",
        ),
        (
            make_pipeline(pre.FunctionTransformer(with_ratio), prepared(), light()),
            "FunctionTransformer(with_ratio)",
        ),
        (
            make_pipeline(pre.FunctionTransformer(as_categories), light(min_data_per_group=2)),
            "FunctionTransformer(as_categories)",
        ),
        (
            make_pipeline(
                make_column_transformer((TfidfVectorizer(), "shop"), ("passthrough", NUMBERS)), light()
            ),
            "TfidfVectorizer",
        ),
        (
            calibrated(make_pipeline(columns(quantiles(), one_hot()), forest()), "sigmoid"),
            "QuantileTransformer",
        ),
    ),
)
def test_another_step_runs_in_its_library_and_the_rest_on_the_kernel(estimator, name):
    frame, y = table(2)
    model = check(estimator.fit(frame, y), new_rows(), exact=False, whole=False, example=frame[:40])
    assert model.traits.form == f"the kernel, after {name} in its library"
    assert not model.traits.predictable_time


def test_only_that_step_runs_in_the_library_and_once_for_all_members(monkeypatch):
    estimator = make_pipeline(
        columns(quantiles(), one_hot()), ensemble.VotingClassifier(members(), voting="soft")
    )
    model, calls = converted(estimator.fit(*table(2)), whole=False), []
    for kind in pre.QuantileTransformer, pre.OneHotEncoder:
        monkeypatch.setattr(
            kind, "transform", lambda s, x, run=kind.transform: calls.append(type(s)) or run(s, x)
        )
    model.form.run(inputs_of(model, new_rows()))
    assert calls == [pre.QuantileTransformer]


def test_members_whose_branches_share_a_name_keep_their_own_columns():
    def member(places):
        return make_pipeline(make_column_transformer((PCA(1), places), remainder="passthrough"), forest())

    x, y = numbers(2)
    vote = ensemble.VotingClassifier([("a", member([0, 1])), ("b", member([2, 3]))], voting="soft").fit(x, y)
    assert_as_library(converted(vote, whole=False).run({"X": x}), vote, x, exact=True)


@pytest.mark.parametrize("step", [SimpleImputer(), pre.Normalizer("max")])
def test_lightgbm_reads_the_tiny_values_of_a_sparse_matrix(step):
    frame = table(2)[0].assign(a=np.arange(200.0) % 3 - 1, b=1.0, c=0.0)
    estimator = make_pipeline(columns(step, one_hot(), sparse_threshold=1), light()).fit(frame, frame.a < 0)
    model = converted(estimator, whole=isinstance(step, SimpleImputer))
    rows = frame[:3].assign(a=np.float32([-1e-35, -1e-36, -1e-34]).astype(float))
    assert_as_library(answered(model, inputs_of(model, rows))[0], estimator, rows, exact=True)


def test_a_selector_with_pandas_output_keeps_each_columns_type():
    frame, y = table(2)
    frame = frame[NUMBERS].fillna(0).assign(b=1.0).astype({"a": np.float32})
    estimator = make_pipeline(select.VarianceThreshold(), pre.StandardScaler(), light())
    check(estimator.set_output(transform="pandas").fit(frame, y), frame, exact=True, example=frame[:9])


def test_pandas_output_from_the_global_setting_reaches_the_workers():
    frame, y = table(2)
    first = columns(imputed(), "passthrough", verbose_feature_names_out=False)
    with sklearn.config_context(transform_output="pandas"):
        estimator = make_pipeline(first, columns(quantiles(), ordinal()), forest()).fit(frame, y)
        with rowcall.Engine(estimator) as engine:
            assert_as_library(engine.predict(frame), estimator, frame, exact=True)


def test_a_ufunc_gets_small_integers_as_they_are(tmp_path):
    frame, y = table(2)
    (frame := frame[["floor"]].astype(np.int8)).to_parquet(path := tmp_path / "rows.parquet")
    estimator = make_pipeline(pre.FunctionTransformer(np.log1p), pre.KBinsDiscretizer(9), forest()).fit(
        frame, y
    )
    with rowcall.Engine(estimator) as engine:
        assert_as_library(engine.predict(frame), estimator, frame, exact=True)
        parts = engine.predict(frame, explain=True)
    total = parts["base_value"] + sum(v for k, v in parts.items() if k.endswith("floor"))
    np.testing.assert_allclose(total, estimator.predict_proba(frame)[:, 1], atol=1e-9)
    got = np.stack(rowcall.predict(estimator, path)["probabilities"].to_numpy())
    np.testing.assert_array_equal(got, estimator.predict_proba(frame))


@pytest.mark.parametrize(("function", "dtype"), [(np.reciprocal, np.int64), (np.square, np.int32)])
def test_a_ufunc_truncates_and_overflows_as_in_the_library(function, dtype, tmp_path):
    frame = table(2)[0][["floor"]].astype(dtype) * 2000 + 1
    frame.to_parquet(path := tmp_path / "rows.parquet")
    estimator = make_pipeline(pre.FunctionTransformer(function), linear_model.Ridge()).fit(
        frame, numbers(1)[1]
    )
    with rowcall.Engine(rowcall.load(estimator, example=frame)) as engine:
        for rows in frame, frame.astype(float):
            assert_as_library(engine.predict(rows), estimator, rows, exact=False)
    assert_as_library({"prediction": rowcall.predict(estimator, path)["prediction"]}, estimator, frame, False)


def test_a_release_that_rounds_otherwise_keeps_its_step(monkeypatch):
    right = step_readers._yeo_johnson
    monkeypatch.setattr(step_readers, "_yeo_johnson", lambda *given: np.nextafter(right(*given), 9))
    estimator = make_pipeline(pre.PowerTransformer(standardize=False), light()).fit(*numbers(2))
    assert rowcall.load(estimator).traits.form == "the kernel, after PowerTransformer in its library"


def test_rows_in_float32_get_a_form_of_their_own():
    frame, y = table(2)
    estimator = make_pipeline(columns(pre.StandardScaler(), ordinal()), light()).fit(frame, y)
    model, narrow = converted(estimator), new_rows().astype(dict.fromkeys(NUMBERS, np.float32))

    async def on_a_loop():
        return model.form_for(inputs_of(model, narrow))

    assert asyncio.run(on_a_loop()) is None
    for rows in narrow, narrow.assign(b=np.arange(200, dtype=np.int16)), narrow.astype({"a": float}):
        outputs, kept = answered(model, inputs_of(model, rows))
        assert_as_library(outputs, estimator, rows.iloc[kept], exact=True)
    assert len(model._small_forms) == 3


def test_a_linear_score_beside_a_final_trees_threshold_is_left_to_the_library():
    x, y = numbers(1)
    stack = ensemble.StackingRegressor([("a", linear_model.Ridge())], lgb.LGBMRegressor(**LGB), cv=2).fit(
        x, y
    )
    cut = stack.final_estimator_.booster_.trees_to_dataframe().threshold[0]
    x[0, 0] += (cut - stack.transform(x[:1])[0, 0]) / stack.estimators_[0].coef_[0]
    assert is_doubtful(converted(stack), {"X": x[:2]}) == [True, False]


def test_the_line_that_says_which_form_runs():

    x, y = numbers(2)
    for estimator, options, line in [
        (forest(), {}, "the kernel"),
        (forest(), {"optimize": "off"}, "its library, since optimize is off"),
        (svm.SVC(), {}, "its library, since SVC is not converted"),
        (
            make_pipeline(PCA(2).set_output(transform="polars"), forest()),
            {},
            "its library, since its steps give a Polars frame",
        ),
    ]:
        assert (
            f"  runs on      {line}"
            in lines_of(describe(rowcall.load(estimator.fit(x, y), **options))).splitlines()
        )


def test_only_listed_estimators_skip_the_checks_of_their_rows():
    x, y = numbers(2)
    for step, is_listed in (pre.QuantileTransformer(n_quantiles=9), True), (NMF(2), False):
        model = rowcall.load(make_pipeline(pre.MinMaxScaler(clip=True), step, GaussianNB()).fit(x, y))
        assert verdict_of(model).by_construction == is_listed


@pytest.mark.parametrize("seed", range(12))
def test_random_pipelines(seed):
    random = np.random.default_rng(seed)

    def pick(options):
        return clone(options[random.integers(len(options))])

    encoder = pick([one_hot(), one_hot(sparse_output=False, min_frequency=6), ordinal(), pre.TargetEncoder()])
    later = pick([select.SelectPercentile(percentile=70), pre.MaxAbsScaler(), pre.FunctionTransformer()])
    last = pick([light(), forest(), logistic(), xgb.XGBClassifier(**XGB)])
    around = [last, calibrated(last, "sigmoid"), FixedThresholdClassifier(last, threshold=0.3)]
    steps = columns(imputed(pick(NUMERIC_STEPS)), encoder)
    types = dict.fromkeys(NUMBERS, random.choice(["float32", "float64"]))
    (frame, y), rows = table(2, seed), new_rows()
    frame, rows = (each.assign(b=each.b / 1000).astype(types) for each in (frame, rows))
    estimator = make_pipeline(steps, later, pick(around)).fit(frame, y)
    model = rowcall.load(estimator)
    assert model.traits.form.startswith("the kernel")
    outputs, kept = answered(model, inputs_of(model, rows), least=0.8)
    assert_as_library(outputs, estimator, rows.iloc[kept], exact=False)
