"""Contributions against the boosters' own, against `shap`, and against Shapley's definition."""

import itertools
import math
import pickle

import catboost
import lightgbm as lgb
import numpy as np
import pytest
import shap
import xgboost as xgb
from sklearn import ensemble, linear_model, neural_network, svm, tree
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline

import rowcall
from bench import flights
from rowcall.optimizers.explain import explaining
from tests.optimizers.tables import FEW, HIST, LGB, NET, NUMBERS, WORDS, XGB, numbers, table

pytestmark = pytest.mark.filterwarnings("ignore")

CAT = {"iterations": 6, "depth": 3, "verbose": 0, "allow_writing_files": False, "thread_count": 1}


def explained(model, x, **options):
    """Of shape [rows, columns + 1], with the base value last."""
    with rowcall.Engine(rowcall.load(model, **options)) as engine:
        found = engine.predict(x, explain=True)
    names = [f"contribution_{name}" for name in getattr(x, "columns", [f"X_{n}" for n in range(x.shape[1])])]
    return np.stack([found[name] for name in (*names, "base_value")], axis=1)


def reference(model, x):
    """The same from the library or from `shap`, for the second class of two and the predicted one of more."""
    if isinstance(model, xgb.XGBModel):
        values = model.get_booster().predict(xgb.DMatrix(x, enable_categorical=True), pred_contribs=True)
    elif isinstance(model, lgb.LGBMModel):
        values = model.predict(x, pred_contrib=True)
        values = values.toarray() if hasattr(values, "toarray") else values
    elif isinstance(model, catboost.CatBoost):
        pool = catboost.Pool(x, cat_features=model.get_cat_feature_indices())
        values = model.get_feature_importance(pool, "ShapValues")
    else:
        explainer = shap.TreeExplainer(model)
        values = explainer.shap_values(x, check_additivity=False).reshape(*x.shape, -1).transpose(0, 2, 1)
        base = np.broadcast_to(np.reshape(explainer.expected_value, (-1, 1)), (*values.shape[:2], 1))
        values = np.concatenate([values, base], axis=2)
    values = values.reshape(x.shape[0], -1, x.shape[1] + 1)
    if values.shape[1] <= 2:
        return values[:, -1]
    return values[np.arange(len(values)), model.predict_proba(x).argmax(axis=1)]


def assert_close(ours, right, share=1e-5):
    np.testing.assert_allclose(ours, right, rtol=0, atol=share * np.ptp(right.sum(axis=1)))


def by_column(values, names, columns):
    """The sums over the features whose names have each column's."""
    owners = np.array([[f"_{column}_" in f"{name}_" for column in columns] for name in names])
    assert (owners.sum(axis=1) == 1).all()
    return np.column_stack([values[:, :-1] @ owners, values[:, -1]])


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (xgb.XGBRegressor(**XGB, objective="count:poisson"), 1),
        (xgb.XGBClassifier(**XGB | {"max_depth": 8, "min_child_weight": 0}), 2),
        (xgb.XGBClassifier(**XGB, num_parallel_tree=2, subsample=0.7), 4),
        (lgb.LGBMRegressor(**LGB, zero_as_missing=True), 1),
        (lgb.LGBMClassifier(**LGB | {"num_leaves": 40}), 2),
        (lgb.LGBMClassifier(**LGB), 3),
        (catboost.CatBoostRegressor(**CAT), 1),
        (catboost.CatBoostClassifier(**CAT), 3),
        (tree.DecisionTreeRegressor(), 1),
        (ensemble.RandomForestClassifier(**FEW), 2),
        (ensemble.ExtraTreesClassifier(**FEW), 5),
        (ensemble.GradientBoostingClassifier(**FEW), 2),
        (ensemble.HistGradientBoostingRegressor(**HIST), 1),
        (ensemble.HistGradientBoostingClassifier(**HIST), 3),
    ],
    ids=lambda each: type(each).__name__ if hasattr(each, "fit") else each,
)
def test_trees(model, task):
    gaps = not isinstance(model, ensemble.GradientBoostingClassifier)
    model.fit(*numbers(task, gaps))
    x, _ = numbers(task, gaps, seed=1)
    assert_close(explained(model, x), reference(model, x))


@pytest.mark.parametrize(
    ("model", "task", "raw"),
    [
        (xgb.XGBRegressor(**XGB, booster="dart", rate_drop=0.5), 1, "predict"),
        (xgb.XGBRegressor(**XGB, gamma=1e9), 1, "predict"),
        (lgb.LGBMRegressor(**LGB, boosting_type="rf", subsample=0.6, subsample_freq=1), 1, "predict"),
        (make_pipeline(pre.KBinsDiscretizer(), linear_model.Ridge()), 1, "predict"),
        (make_pipeline(pre.MinMaxScaler(), linear_model.RidgeClassifier()), 3, "decision_function"),
        (
            make_pipeline(pre.PowerTransformer(), ensemble.GradientBoostingClassifier(**FEW)),
            3,
            "decision_function",
        ),
        (xgb.XGBClassifier(**XGB, multi_strategy="multi_output_tree"), 3, "margin"),
    ],
    ids=range(7),
)
def test_the_sum_where_there_is_no_reference(model, task, raw):
    x, y = numbers(task)
    model.fit(x, y)
    right = model.predict(x, output_margin=True) if raw == "margin" else getattr(model, raw)(x)
    np.testing.assert_allclose(explained(model, x).sum(axis=1), right.reshape(200, -1).max(axis=1), atol=1e-5)


def test_a_row_has_the_same_bits_alone_in_a_copy_and_without_the_optimizer():
    model = ensemble.RandomForestClassifier(**FEW).fit(*numbers(3))
    x, method = numbers(3, seed=1)[0].repeat(8, axis=0), explaining(rowcall.load(model))
    whole = method.run({"X": x})
    for other in pickle.loads(pickle.dumps(method)), explaining(rowcall.load(model, optimize="off")):
        for rows in slice(1599, None), slice(3, 40):
            np.testing.assert_equal(other.run({"X": x[rows]}), {n: a[rows] for n, a in whole.items()})


def test_a_tree_of_great_depth_with_large_leaves():
    """`shap` itself loses its digits here, so only the sum is held against the library."""
    x = np.concatenate([np.eye(120), np.zeros((1, 120))])
    model = tree.DecisionTreeRegressor().fit(x, 1e5 + np.append(1.2 ** np.arange(120) % 7 + 1, 0))
    assert model.get_depth() > 100
    rows = (np.random.default_rng(0).random((50, 120)) < 0.02).astype(float)
    found = explained(model, rows)
    np.testing.assert_allclose(found.sum(axis=1), model.predict(rows), rtol=0, atol=1e-4)


def test_the_definition_on_histogram_boosting_with_categories():
    """`shap` does not read its sets of categories."""
    frame, y = table(1)
    frame = frame[["a", "colour", "shop"]].astype({"colour": "category", "shop": "category"})
    model = ensemble.HistGradientBoostingRegressor(**HIST).fit(frame, y)
    rows, order = model._preprocessor.transform(frame[:8]), [2, 0, 1]  # its categories come first

    def mean(tree, row, known, node=0):
        if (own := tree.nodes[node])["is_leaf"]:
            return own["value"]
        left, right = (mean(tree, row, known, own[side]) for side in ("left", "right"))
        if own["feature_idx"] not in known:
            return right + (left - right) * tree.nodes[own["left"]]["count"] / own["count"]
        if np.isnan(value := row[own["feature_idx"]]):
            return left if own["missing_go_to_left"] else right
        if own["is_categorical"]:
            return (
                left
                if tree.raw_left_cat_bitsets[own["bitset_idx"]][int(value) // 32] >> int(value) % 32 & 1
                else right
            )
        return left if value <= own["num_threshold"] else right

    right = np.zeros((8, 3))
    for (place, row), players, (own,) in itertools.product(
        enumerate(rows), itertools.permutations(range(3)), model._predictors
    ):
        right[place, list(players)] += np.diff(
            [mean(own, row, players[:n]) for n in range(4)]
        ) / math.factorial(3)
    found = explained(model, frame[:8])
    np.testing.assert_allclose(found[:, :-1], right[:, order], atol=1e-6)
    np.testing.assert_allclose(found.sum(axis=1), model.predict(frame[:8]), atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        xgb.XGBClassifier(**XGB | {"max_depth": 6}, enable_categorical=True),
        lgb.LGBMClassifier(**LGB | {"num_leaves": 31}),
    ],
    ids=["xgboost", "lightgbm"],
)
def test_flights_from_a_boosters_file(model, tmp_path):
    rows = flights.read_table()[::100]
    frame = flights.from_frame(rows[flights.COLUMNS])
    model.fit(frame, rows["arr_delay"] > 15)
    getattr(model, "booster_", model).save_model(
        path := tmp_path / f"late.{'txt' if hasattr(model, 'booster_') else 'ubj'}"
    )
    assert_close(explained(path, frame), reference(model, frame))


def prepared(last, sparse=False, numbers=None):
    numbers = numbers or make_pipeline(SimpleImputer(add_indicator=True), pre.StandardScaler())
    encoder = pre.OneHotEncoder(handle_unknown="ignore", sparse_output=sparse)
    return make_pipeline(
        make_column_transformer(
            (numbers, NUMBERS), (encoder, [*WORDS, "floor"]), sparse_threshold=float(sparse)
        ),
        last,
    )


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("last", "sparse"),
    [
        (ensemble.RandomForestClassifier(**FEW), False),
        (xgb.XGBClassifier(**XGB), True),
        (catboost.CatBoostClassifier(**CAT), False),
    ],
    ids=["forest", "xgboost", "catboost"],
)
def test_the_features_of_a_column_are_added_up(last, sparse, dtype):
    model, (frame, _) = prepared(last, sparse).fit(*table(3)), table(3, seed=1)
    frame = frame.astype(dict.fromkeys(NUMBERS, dtype))
    frame.loc[:3, "shop"] = "never seen"
    right = reference(last, model[0].transform(frame))
    assert_close(explained(model, frame), by_column(right, model[0].get_feature_names_out(), frame.columns))


def doubled(table):
    return np.column_stack([table, table * 2])


@pytest.mark.parametrize(
    ("last", "sparse"),
    [
        (ensemble.HistGradientBoostingRegressor(**HIST), False),
        (xgb.XGBRegressor(**XGB), True),
        (lgb.LGBMRegressor(**LGB), True),
        (catboost.CatBoostRegressor(**CAT), False),
        (linear_model.Ridge(), False),
    ],
    ids=["histogram", "xgboost", "lightgbm", "catboost", "linear"],
)
def test_steps_of_the_library_that_keep_columns_apart(last, sparse):
    """Any step does that gets only one column."""
    branches = make_column_transformer(
        (
            make_pipeline(
                SimpleImputer(),
                SimpleImputer(missing_values=0),
                pre.QuantileTransformer(n_quantiles=9),
                pre.SplineTransformer(),
            ),
            ["b", "a"],
        ),
        (make_pipeline(SimpleImputer(), pre.FunctionTransformer(doubled)), ["c"]),
        (
            TfidfVectorizer(max_features=5) if sparse else pre.OrdinalEncoder(max_categories=5),
            "shop" if sparse else ["shop"],
        ),
        sparse_threshold=float(sparse),
    )
    frame, y = table(1)
    model = make_pipeline(branches, last).fit(frame := frame[[*NUMBERS, "shop"]], y)
    features = branches.transform(frame)
    if hasattr(last, "coef_"):
        right = np.column_stack([features * last.coef_, np.full(len(frame), last.intercept_)])
    else:
        right = reference(last, features)
    b, a, c, shop, base = (part.sum(axis=1) for part in np.split(right, [7, 14, 16, -1], axis=1))
    assert_close(explained(model, frame), np.column_stack([a, b, c, shop, base]))


def test_catboost_with_categories_from_its_file(tmp_path):
    frame, y = table(2)
    frame = frame.drop(columns="colour")
    model = catboost.CatBoostClassifier(**CAT, cat_features=["shop"]).fit(frame, y)
    model.save_model(str(path := tmp_path / "model.cbm"))
    for source in path, model:
        assert_close(found := explained(source, frame), reference(model, frame))
    np.testing.assert_allclose(found.sum(axis=1), model.predict(frame, "RawFormulaVal"), atol=1e-9)


def test_rows_that_the_kernel_leaves_to_the_library():
    x, y = numbers(1, gaps=True)
    x[:, 3] = np.abs(x[:, 3])
    model = lgb.LGBMRegressor(**LGB, min_data_per_group=1, cat_smooth=0).fit(
        x, y + 5 * (x[:, 3] == 1), categorical_feature=[3]
    )
    x[:6, 3], x[6:9, 0] = [-1, -7.5, 1.5, 2**30, 0.5, 99], [np.inf, -np.inf, 1e300]
    assert rowcall.load(model).form.run({"X": x})["doubtful"].sum() == 8
    assert_close(explained(model, x), reference(model, x))
    with pytest.raises(rowcall.InvalidInput, match="between -1 and 0"):
        explained(model, np.array([[0, 0, 0, -0.5]]))


def test_xgboost_rounds_a_code_to_float32_first():
    x, y = numbers(3)
    x[:, 3] = y
    model = xgb.XGBRegressor(**XGB, enable_categorical=True, feature_types=[*"qqqc"]).fit(x, y)
    x[:, 3] = np.nextafter(y + 1, 0)
    np.testing.assert_allclose(explained(model, x).sum(axis=1), model.predict(x), atol=1e-5)


def test_a_row_that_the_library_refuses_gets_its_error():
    model = ensemble.RandomForestRegressor(**FEW).fit(*numbers(1))
    with pytest.raises(rowcall.InvalidInput, match=r"the estimator refused.*infinity"):
        explained(model, np.array([[np.inf, 0, 0, 0]]))


@pytest.mark.parametrize("centres", [True, False])
@pytest.mark.parametrize(
    ("last", "task"),
    [(linear_model.Ridge(), 1), (svm.LinearSVC(), 2), (linear_model.LogisticRegression(), 3)],
    ids=["ridge", "svm", "logistic"],
)
def test_linear_terms_are_against_the_scalers_means(last, task, centres):
    scaler = make_pipeline(SimpleImputer(), pre.StandardScaler(with_mean=centres))
    model, (frame, _) = prepared(last, numbers=scaler).fit(*table(task)), table(task, seed=1)
    features = model[0].transform(frame)
    means = np.zeros(features.shape[1])
    means[:3] = model[0].transform(table(task)[0])[:, :3].mean(axis=0)
    own = model.predict(frame) if task > 2 else np.zeros(len(frame), int)
    weights, biases = np.atleast_2d(last.coef_)[own], np.atleast_1d(last.intercept_)[own]
    right = np.column_stack([weights * (features - means), biases + weights @ means])
    assert_close(
        explained(model, frame), by_column(right, model[0].get_feature_names_out(), frame.columns), 1e-9
    )


@pytest.mark.parametrize(
    "model", [lgb.LGBMClassifier(**LGB), catboost.CatBoostClassifier(**CAT)], ids=range(2)
)
def test_the_score_beneath_a_calibration_and_a_threshold(model):
    x, y = numbers(2)
    calibrated = CalibratedClassifierCV(model, cv=3).fit(x, y)
    folds = [reference(each.estimator, x) for each in calibrated.calibrated_classifiers_]
    assert_close(explained(calibrated, x), np.mean(folds, axis=0))
    cut = FixedThresholdClassifier(model, threshold=0.2).fit(x, y)
    assert_close(explained(cut, x), reference(cut.estimator_, x))


def test_a_calibration_that_reverses_the_score_beneath_is_refused():
    x, y = numbers(2)
    calibrated = CalibratedClassifierCV(FrozenEstimator(lgb.LGBMClassifier(**LGB).fit(x, y))).fit(x, 1 - y)
    with pytest.raises(rowcall.InvalidInput, match="a higher score into a lower probability"):
        explained(calibrated, x)


@pytest.mark.parametrize(("task", "scale"), [(2, "log-odds"), (3, "score")])
def test_only_a_score_that_is_log_odds_is_called_so(task, scale):
    assert explaining(rowcall.load(lgb.LGBMClassifier(**LGB).fit(*numbers(task)))).traits.scale == scale


@pytest.mark.parametrize("is_bare", [False, True])
def test_the_scale_of_a_poisson_catboost_is_that_of_its_own_predict(is_bare):
    (x, y), settings = numbers(1), CAT | {"loss_function": "Poisson"}
    last = catboost.CatBoost(settings) if is_bare else catboost.CatBoostRegressor(**settings)
    pipeline = make_pipeline(SimpleImputer(), last).fit(x, np.abs(y))
    model = explaining(rowcall.load(pipeline))
    outputs = model.run(model.signature.check(x))
    total = outputs["base_value"] + outputs["contributions"].sum(axis=1)
    undo = {"prediction": np.positive, "log of the prediction": np.exp}[model.traits.scale]
    np.testing.assert_allclose(undo(total), pipeline.predict(x), atol=1e-6)


def test_a_scaled_score_beneath_a_calibration_is_not_called_log_odds():
    calibrated = CalibratedClassifierCV(lgb.LGBMClassifier(**LGB, sigmoid=0.5), cv=2).fit(*numbers(2))
    assert explaining(rowcall.load(calibrated)).traits.scale == "score"


@pytest.mark.parametrize("optimize", ["auto", "off"])
@pytest.mark.parametrize(
    ("model", "task", "reason"),
    [
        (neural_network.MLPClassifier(**NET), 2, "it is a network"),
        (make_pipeline(PCA(2), ensemble.RandomForestRegressor(**FEW)), 1, "PCA may mix columns"),
        (make_pipeline(PCA(2), catboost.CatBoostRegressor(**CAT)), 1, "PCA"),
        (catboost.CatBoostRegressor(**CAT | {"depth": 6}, grow_policy="Depthwise"), 1, "do not add up"),
        (catboost.CatBoostRegressor(**CAT, loss_function="RMSEWithUncertainty"), 1, "some of its scores"),
        (svm.SVR(), 1, "SVR is not converted"),
        (ensemble.RandomForestRegressor(**FEW), 0, "several answers for a row"),
        (ensemble.StackingRegressor([("a", linear_model.Ridge())]), 1, "StackingRegressor"),
    ],
    ids=range(8),
)
def test_what_cannot_be_explained_exactly_is_refused(model, task, reason, optimize):
    x, y = numbers(task)
    with pytest.raises(rowcall.InvalidInput, match=f"cannot be explained exactly: .*{reason}"):
        explained(model.fit(x, y), x, optimize=optimize)
