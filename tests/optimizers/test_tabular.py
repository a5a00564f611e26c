"""`optimize="auto"` against each library, on rows that lie on and beside every threshold."""

import json
import logging
import pickle
from functools import partial

import joblib
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn import ensemble, linear_model, neural_network, svm, tree
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import rowcall
from rowcall.checks.budget import AuditBudget
from rowcall.kernels.forest import Forest
from rowcall.kernels.trees import as_if_float32
from rowcall.optimizers.tabular import boosters, estimators, plan_of
from rowcall.optimizers.tabular.model import OptimizedModel
from rowcall.tensors import row_count
from tests.optimizers.tables import (
    FEW,
    HIST,
    LGB,
    NET,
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


def thresholds_of(model):
    """By feature, from what each library shows of its own trees."""
    if isinstance(model, xgb.XGBModel):
        dump = json.loads(model.get_booster().save_raw("json"))["learner"]["gradient_booster"]
        keys, trees = (
            ("split_indices", "split_conditions", "left_children"),
            dump.get("gbtree", dump)["model"],
        )
        nodes = (node for each in trees["trees"] for node in zip(*map(each.get, keys), strict=True))
        return {(feature, float(np.float32(value))) for feature, value, left in nodes if left >= 0}
    if isinstance(model, lgb.LGBMModel):
        nodes = model.booster_.trees_to_dataframe().dropna(subset="threshold")
        return {(int(f[-1]), t) for f, t in zip(nodes.split_feature, nodes.threshold, strict=True)}
    if hasattr(model, "_predictors"):
        nodes = np.concatenate([each.nodes for iteration in model._predictors for each in iteration])
        return {(n["feature_idx"], n["num_threshold"]) for n in nodes if not n["is_leaf"]}
    members = model.estimators_ if hasattr(model, "estimators_") else [model] * hasattr(model, "tree_")
    members = np.ravel(members) if isinstance(members, np.ndarray) else members
    return {p for m in members for p in zip(m.tree_.feature, m.tree_.threshold, strict=True) if p[0] >= 0}


def beside_thresholds(model, x):
    rows = [x]
    for n, (feature, value) in enumerate(sorted(thresholds_of(model))):
        if abs(value) < 1e30:
            narrow = np.float32(value)
            near = [value, narrow, *np.nextafter(value, [-np.inf, np.inf])]
            near += [np.nextafter(narrow, np.float32(side)) for side in (-np.inf, np.inf)]
            block = x[np.arange(n, n + 8) % len(x)].repeat(len(near), axis=0)
            block[:, feature] = near * 8
            rows.append(block)
    return np.concatenate(rows)


@pytest.mark.parametrize(
    ("estimator", "task", "gaps"),
    cases(
        (tree.DecisionTreeClassifier(max_depth=5), 3, True),
        (tree.DecisionTreeRegressor(min_samples_split=999), 1, False),
        (tree.ExtraTreeRegressor(max_depth=5, random_state=0), 0, False),
        (ensemble.RandomForestClassifier(max_depth=4, **FEW), 2, True),
        (ensemble.RandomForestClassifier(max_depth=3, class_weight="balanced", **FEW), 9, False),
        (ensemble.RandomForestRegressor(max_depth=4, **FEW), 1, True),
        (ensemble.ExtraTreesClassifier(max_depth=4, **FEW), 3, False),
        (ensemble.ExtraTreesRegressor(max_depth=4, **FEW), 0, False),
        (ensemble.GradientBoostingClassifier(**FEW), 2, False),
        (ensemble.GradientBoostingClassifier(loss="exponential", init="zero", **FEW), 2, False),
        (ensemble.GradientBoostingClassifier(n_iter_no_change=1, tol=0.1, **FEW), 3, False),
        (ensemble.GradientBoostingRegressor(loss="huber", **FEW), 1, False),
        (ensemble.HistGradientBoostingClassifier(**HIST), 2, True),
        (ensemble.HistGradientBoostingClassifier(**HIST | {"max_iter": 2}), 5, True),
        (ensemble.HistGradientBoostingRegressor(loss="poisson", **HIST), 1, False),
        (xgb.XGBClassifier(**XGB), 2, True),
        (xgb.XGBClassifier(learning_rate=300, **XGB), 2, True),  # where its sigmoid stops falling
        (xgb.XGBClassifier(**XGB), 3, True),
        (xgb.XGBClassifier(objective="multi:softmax", **XGB), 3, False),
        (xgb.XGBClassifier(gamma=8, tree_method="exact", **XGB), 2, True),
        (xgb.XGBRFClassifier(**XGB), 3, False),
        (xgb.XGBRegressor(**XGB), 0, True),
        (xgb.XGBRegressor(multi_strategy="multi_output_tree", **XGB), 0, True),
        (xgb.XGBClassifier(multi_strategy="multi_output_tree", **XGB), 3, True),
        (xgb.XGBClassifier(booster="dart", rate_drop=0.5, **XGB), 2, True),
        (xgb.XGBClassifier(booster="dart", rate_drop=0.5, **XGB), 3, False),
        (xgb.XGBRegressor(booster="dart", rate_drop=0.5, **XGB), 1, True),
        (xgb.XGBRegressor(objective="reg:quantileerror", quantile_alpha=[0.4, 0.5, 0.6], **XGB), 1, True),
        (lgb.LGBMClassifier(zero_as_missing=True, **LGB), 2, True),
        (lgb.LGBMRegressor(zero_as_missing=True, **LGB), 1, False),
        *((xgb.XGBRegressor(objective=o, **XGB), 1, True) for o in ("reg:absoluteerror", "count:poisson")),
        (lgb.LGBMClassifier(sigmoid=0.7, **LGB), 2, True),
        (lgb.LGBMClassifier(**LGB), 3, False),
        (lgb.LGBMClassifier(objective="multiclassova", **LGB), 3, True),
        (lgb.LGBMClassifier(boosting_type="rf", subsample=0.6, subsample_freq=1, **LGB), 2, True),
        (lgb.LGBMRegressor(boosting_type="dart", use_missing=False, **LGB), 1, True),
        (lgb.LGBMRegressor(objective="tweedie", **LGB), 1, True),
        (lgb.LGBMRegressor(**LGB | {"min_child_samples": 999}), 1, False),
    ),
)
def test_trees_give_the_librarys_bits(estimator, task, gaps):
    x, y = numbers(task, gaps)
    model, rows = converted(estimator.fit(x, y)), beside_thresholds(estimator, x)
    tiny = np.tile(x[:6], (4, 1))
    tiny[:, 3] = np.repeat([0.0, 1e-36, -float(np.float32(1e-35)), -1e-300], 6)
    rows = np.concatenate([rows, tiny])
    if plan_of(model.wrapped).predictor.takes_missing:  # also in columns that had no gap in training
        rows = np.concatenate([rows, np.where(np.eye(4)[np.arange(200) % 4], np.nan, x)])
    outputs, kept = answered(model, {"X": rows}, least=0.7)
    assert_as_library(outputs, estimator, rows[kept], exact=True)


@pytest.mark.parametrize(
    ("estimator", "task"),
    cases(
        *((linear_model.LogisticRegression(max_iter=20), task) for task in (2, 3)),
        *((linear_model.RidgeClassifier(), task) for task in (2, 3)),
        (linear_model.SGDClassifier(loss="log_loss", random_state=0), 2),
        (linear_model.LinearRegression(fit_intercept=False), 0),
        (linear_model.Lasso(0.01), 1),
        (svm.LinearSVC(), 3),
        (svm.LinearSVR(random_state=0), 1),
        *((neural_network.MLPClassifier(**NET), task) for task in (2, 3)),
        *((neural_network.MLPRegressor(activation=a, **NET), 1) for a in ("tanh", "logistic", "identity")),
    ),
)
def test_linear_models_and_networks(estimator, task):
    x, y = numbers(task)
    pipeline = make_pipeline(pre.StandardScaler(), estimator).fit(x, y)
    outputs, kept = answered(converted(pipeline), {"X": x})
    assert_as_library(outputs, pipeline, x[kept], exact=False)


@pytest.mark.parametrize(
    ("last", "steps"),
    cases(
        (ensemble.RandomForestClassifier(**FEW), columns(imputed(pre.StandardScaler()), one_hot())),
        (ensemble.RandomForestClassifier(**FEW), columns(pre.RobustScaler(), ordinal())),
        (
            tree.DecisionTreeClassifier(),
            columns(imputed(pre.MinMaxScaler(clip=True)), one_hot(max_categories=4)),
        ),
        (
            linear_model.LogisticRegression(max_iter=20),
            columns(
                imputed(pre.MaxAbsScaler(), add_indicator=True, strategy="median"),
                imputed(one_hot(sparse_output=False), pre.StandardScaler(), strategy="most_frequent"),
            ),
        ),
        (
            ensemble.HistGradientBoostingClassifier(categorical_features=[4], **HIST),
            columns("passthrough", ordinal()),
        ),
        (xgb.XGBClassifier(**XGB), columns("passthrough", one_hot())),  # sparse, where a zero is missing
        (xgb.XGBClassifier(**XGB), columns("passthrough", one_hot(), sparse_threshold=0)),
        (lgb.LGBMClassifier(**LGB), columns(pre.StandardScaler(), one_hot())),
        (lgb.LGBMClassifier(zero_as_missing=True, **LGB), columns("passthrough", one_hot())),
        (
            ensemble.ExtraTreesClassifier(**FEW),
            columns(imputed(), make_pipeline(one_hot(sparse_output=False), pre.StandardScaler())),
        ),
        (lgb.LGBMClassifier(**LGB), columns("drop", ordinal()).set_output(transform="pandas")),
    ),
)
def test_pipelines_with_gaps_and_unseen_categories(last, steps):
    pipeline = make_pipeline(steps, last).fit(*table(3))
    model, rows = converted(pipeline), table(3, seed=1)[0]
    rows.loc[::7, "shop"], rows.loc[::9, "floor"], rows.loc[::5, "a"] = "new", 15, 0.0
    inputs = inputs_of(model, rows)
    outputs, kept = answered(model, inputs)
    assert_as_library(outputs, pipeline, rows.iloc[kept], exact=not hasattr(last, "coef_"))
    if not isinstance(last, xgb.XGBModel | lgb.LGBMModel | ensemble.HistGradientBoostingClassifier):
        features, columns = steps.transform(rows), model.form.columns
        features = features.toarray() if hasattr(features, "toarray") else np.asarray(features)
        ((slots, _),) = columns.blocks(inputs, len(rows))
        np.testing.assert_array_equal(slots[[*columns.slots.values()]].T, features[:, [*columns.slots]])


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    ("estimator", "task"),
    cases(
        (xgb.XGBClassifier(enable_categorical=True, **XGB), 3),
        (xgb.XGBRegressor(enable_categorical=True, max_cat_to_onehot=99, **XGB), 1),
        (lgb.LGBMClassifier(min_data_per_group=2, cat_smooth=1, **LGB), 3),
        (lgb.LGBMRegressor(min_data_per_group=2, cat_smooth=1, **LGB), 1),
        (ensemble.HistGradientBoostingClassifier(**HIST), 3),
    ),
)
def test_categorical_splits(estimator, task, native):
    frame, y = table(task)
    kinds = {name: frame[name].astype("category").dtype for name in [*WORDS, "floor"]}
    source = estimator.fit(frame.astype(kinds), y)
    if native and not hasattr(estimator, "_predictors"):
        source = estimator.get_booster() if hasattr(estimator, "get_booster") else estimator.booster_
    model, rows = converted(source), pd.concat([frame, frame.apply(np.random.default_rng(0).permutation)])
    assert plan_of(model.wrapped).predictor.scorer.trees.sets
    rows = rows.reset_index(drop=True).astype(frame.dtypes)
    rows.loc[::7, "shop"], rows.loc[::9, "floor"] = "new", 15
    outputs, kept = answered(model, inputs_of(model, rows))
    known = rows.assign(**{n: rows[n].where(rows[n].isin(k.categories)) for n, k in kinds.items()})
    assert_as_library(outputs, estimator, known.astype(kinds).iloc[kept], exact=True)


def test_categories_that_were_trained_as_codes():
    x, y = numbers(2)
    x[:, 3] = y * 40 + np.arange(200) % 7
    kinds = {"enable_categorical": True, "feature_types": [*"qqqc"]}
    first = xgb.XGBClassifier(**kinds, **XGB).fit(x, y)
    second = lgb.LGBMClassifier(min_data_per_group=2, **LGB).fit(x, y, categorical_feature=[3])
    x[:, 3] = [*range(194), np.nan, -0.0, -1, -0.5, 1.5, 1e12]
    for estimator in first, second:
        outputs, kept = answered(converted(estimator), {"X": x})
        assert kept.max() == 195
        assert_as_library(outputs, estimator, x[kept], exact=True)


def test_an_older_xgboost_stored_nan_as_the_threshold_of_a_categorical_split():
    x, y = numbers(3)
    x[:, 3] = y
    estimator = xgb.XGBRegressor(enable_categorical=True, feature_types=[*"qqqc"], **XGB).fit(x, y)
    dump = json.loads(estimator.get_booster().save_raw("json"))
    for each in dump["learner"]["gradient_booster"]["model"]["trees"]:
        for node in each["categories_nodes"]:
            each["split_conditions"][node] = np.nan
    text = json.dumps(dump)
    assert "NaN" in text
    model = converted(xgb.Booster(model_file=bytearray(text.encode())))
    assert_as_library(answered(model, {"X": x})[0], estimator, x, exact=True)


def test_an_encoder_refuses_a_column_that_a_later_step_drops():
    x, y = numbers(2)
    steps = pre.OrdinalEncoder(), make_column_transformer(("passthrough", [3]))
    model = converted(make_pipeline(*steps, ensemble.RandomForestClassifier(**FEW)).fit(x, y))
    with pytest.raises(rowcall.InvalidInput, match="input 'X', column 0: expected one of"):
        model.run({"X": x[:1] + np.array([1, 0, 0, 0])})


def test_early_stopping_uses_the_best_iteration():
    (x, y), held_out = numbers(2), [numbers(2, seed=1)]
    fast = {"n_estimators": 60, "learning_rate": 1.0}
    first = xgb.XGBClassifier(early_stopping_rounds=4, **XGB | fast).fit(
        x, y, eval_set=held_out, verbose=False
    )
    stop = lgb.early_stopping(4, verbose=False)
    second = lgb.LGBMClassifier(**LGB | fast).fit(x, y, eval_set=held_out, callbacks=[stop])
    assert first.best_iteration + 1 < first.get_booster().num_boosted_rounds() and second.best_iteration_ < 60
    for estimator, source in (first, first), (first, first.get_booster()), (second, second):
        outputs, kept = answered(converted(source), {"X": x})
        assert_as_library(outputs, estimator, x[kept], exact=True)


@pytest.mark.parametrize("estimator", [xgb.XGBClassifier(**XGB), lgb.LGBMClassifier(**LGB)])
def test_a_large_batch_goes_through_a_wrappers_trees_once(estimator, monkeypatch):
    x, y = numbers(2)
    model, labels = rowcall.load(estimator.fit(x, y), optimize="off"), estimator.predict(x)
    calls, booster = [], xgb.Booster if isinstance(estimator, xgb.XGBModel) else lgb.Booster
    name = "inplace_predict" if booster is xgb.Booster else "predict"
    method = getattr(booster, name)
    monkeypatch.setattr(booster, name, lambda *a, **k: calls.append(name) or method(*a, **k))
    np.testing.assert_array_equal(model.run({"X": x})["label"], labels)
    assert calls == [name]


def test_two_labels_a_row_are_not_taken_for_two_classes():
    x, y = numbers(4)
    estimator = xgb.XGBClassifier(**XGB).fit(x, np.stack([y % 2, y // 2], axis=1))
    for model in converted(estimator), converted(estimator.get_booster()):
        assert_as_library(answered(model, {"X": x})[0], estimator, x, exact=True)
        rows = np.concatenate([x, [[2.0**128 - 2.0**105, 0, 0, 0]]])  # the last is doubtful
        assert_as_library(model.run({"X": rows}), estimator, rows, exact=True)


def test_histogram_boosting_that_was_trained_on_infinities():
    x, y = numbers(1)
    x[:, 3] = np.where(y > 1, np.inf, -np.inf)
    estimator = ensemble.HistGradientBoostingRegressor(**HIST).fit(x, y)
    x[::2, 3] = 0
    assert_as_library(converted(estimator).run({"X": x}), estimator, x, exact=True)


def test_tied_votes_get_the_librarys_label():
    x, y = numbers(3)
    forest = ensemble.RandomForestClassifier(2, random_state=0).fit(x, np.array(["c", "a", "b"])[y])
    rows = numbers(3, seed=1)[0]
    outputs = answered(converted(forest), {"X": rows}, least=1)[0]
    assert (outputs["probabilities"].max(axis=1) == 0.5).sum() > 20
    assert_as_library(outputs, forest, rows, exact=True)

    # At exactly 0, this library says the second class and its histogram boosting the first.
    even = ensemble.GradientBoostingClassifier(n_estimators=1).fit([[0], [0], [1], [2]], [0, 1, 0, 1])
    even.estimators_[0, 0].tree_.value[1] = 0
    model = converted(even)
    assert is_doubtful(model, {"X": np.zeros((1, 1))}) == [True]
    assert model.run({"X": np.zeros((1, 1))})["label"].tolist() == even.predict([[0]]).tolist() == [1]


@pytest.mark.parametrize(
    ("name", "value"),
    [("a", np.inf), ("a", 1e300), ("b", np.nan), ("shop", "new"), ("shop", ""), ("floor", 15)],
)
def test_a_row_that_the_library_refuses_gets_its_error(name, value):
    frame, y = table(2)
    steps = columns(pre.StandardScaler(), pre.OneHotEncoder())
    model = converted(
        make_pipeline(steps, ensemble.GradientBoostingClassifier(**FEW)).fit(
            frame.fillna({"a": 0, "b": 0}), y
        )
    )
    inputs = inputs_of(model, frame.dropna()[:2])
    inputs[name] = inputs[name].copy()
    inputs[name][1] = value
    with pytest.raises(rowcall.InvalidInput) as right:
        model.wrapped.run(inputs)
    assert is_doubtful(model, inputs) == [False, True]
    with pytest.raises(rowcall.InvalidInput) as got:
        model.run(inputs)
    assert str(got.value) == str(right.value)


def test_a_sum_that_cancels_is_left_to_the_library():
    x = numbers(1)[0][:, :2]
    model = converted(linear_model.LinearRegression().fit(x, x[:, 0] - x[:, 1]))
    rows = {"X": np.array([[1e12, 0.0], [1e12, 1e12]])}
    assert is_doubtful(model, rows) == [False, True]
    assert model.run(rows)["prediction"][0] == pytest.approx(1e12)


def parsed(frame):
    return pd.DataFrame(map(json.loads, frame["record"]))


@pytest.mark.parametrize("record", ['{"b": 1, "a": 2}', '{"a": 2, "c": 1}', '{"a": 2}'])
def test_a_step_that_gives_other_columns_gets_the_librarys_error(record):
    x, y = numbers(1)
    frame = pd.DataFrame({"record": [json.dumps({"a": a, "b": b}) for a, b in x[:, :2]]})
    pipeline = make_pipeline(pre.FunctionTransformer(parsed), ensemble.RandomForestRegressor(**FEW))
    model = converted(pipeline.fit(frame, y), whole=False, example=frame[:20])
    with pytest.raises(rowcall.InvalidInput, match="feature names should match"):
        model.run(model.signature.check({"record": [record]}))


def test_small_integers_that_are_scaled_beside_float32():
    frame = pd.DataFrame({"n": np.arange(0, 400, 2, np.int16), "colour": ["red", "blue"] * 100})
    encoder = one_hot(dtype=np.float32, sparse_output=False)
    steps = make_column_transformer(("passthrough", ["n"]), (encoder, ["colour"])), pre.StandardScaler()
    pipeline = make_pipeline(*steps, tree.DecisionTreeRegressor()).fit(frame, np.arange(200.0))
    inputs = [rowcall.TensorSpec("n", np.int16, (None,)), rowcall.TensorSpec("colour", str, (None,))]
    signature = rowcall.Signature(inputs, [rowcall.TensorSpec("prediction", float, (None,))])
    model, rows = converted(pipeline, signature=signature), frame.assign(n=frame.n + 1)
    assert_as_library(answered(model, signature.check(rows), least=1)[0], pipeline, rows, exact=True)


def test_a_tree_of_thousands_of_levels():
    x = np.arange(3000.0)[:, None]
    deep = tree.DecisionTreeClassifier().fit(x, np.arange(3000) % 2)
    assert deep.get_depth() == 2999
    assert_as_library(answered(converted(deep), {"X": x}, least=1)[0], deep, x, exact=True)


@pytest.mark.parametrize(
    ("last", "encoder"),
    cases(
        (linear_model.Ridge(), one_hot()),
        (ensemble.RandomForestRegressor(2, random_state=0), one_hot()),
        (ensemble.RandomForestRegressor(**FEW), ordinal()),
        (xgb.XGBRegressor(**XGB), one_hot(sparse_output=False)),
        (xgb.XGBRegressor(enable_categorical=True, **XGB), None),
        (lgb.LGBMRegressor(min_data_per_group=1, cat_smooth=1, **LGB), None),
    ),
)
def test_thousands_of_categories(last, encoder):
    shops = np.random.default_rng(0).permutation(np.arange(6000) % 2500)
    frame, y = pd.DataFrame({"shop": [f"s{n}" for n in shops], "a": np.arange(6000.0)}), shops % 7 * shops
    if encoder:
        last = make_pipeline(make_column_transformer((encoder, ["shop"]), remainder="passthrough"), last)
    else:
        frame = frame.astype({"shop": "category"})
    model = converted(last.fit(frame, y))
    outputs, kept = answered(model, model.signature.check(frame))
    assert_as_library(
        outputs, last, frame.iloc[kept], exact=not hasattr(last[-1] if encoder else last, "coef_")
    )
    assert model.form.columns.width < 5


class RandomForestClassifier(ensemble.RandomForestClassifier):
    def predict_proba(self, X):
        return super().predict_proba(X)[:, ::-1]


@pytest.mark.parametrize(
    ("estimator", "reason"),
    cases(
        (
            RandomForestClassifier(**FEW),
            "RandomForestClassifier is not converted",
        ),
        (svm.SVC(), "SVC is not converted"),
        (ensemble.VotingClassifier([("a", svm.LinearSVC()), ("b", svm.SVC())]), "SVC is not converted"),
        (linear_model.SGDClassifier(loss="modified_huber"), "not the sigmoid"),
        (ensemble.GradientBoostingRegressor(init=linear_model.Ridge(), **FEW), "starts from"),
        (xgb.XGBClassifier(missing=0, **XGB), "a number for a gap"),
        (xgb.XGBClassifier(objective="binary:hinge", **XGB), "objective"),
        (lgb.LGBMClassifier(pred_early_stop=True, **LGB), "prediction settings"),
        (lgb.LGBMRegressor(linear_tree=True, **LGB), "linear models"),
        (lgb.LGBMRegressor(reg_sqrt=True, **LGB), "sqrt"),
    ),
)
def test_anything_else_runs_in_its_library(estimator, reason):
    model = rowcall.load(estimator.fit(*numbers(2)))
    assert not isinstance(model, OptimizedModel)
    assert model.traits.form.startswith("its library, since ") and reason in model.traits.form


@pytest.fixture(scope="module")
def forest_file(tmp_path_factory):
    pipeline = make_pipeline(columns(imputed(), one_hot()), ensemble.RandomForestClassifier(**FEW))
    search = GridSearchCV(pipeline, {"randomforestclassifier__max_depth": [4]}, cv=2).fit(*table(3))
    joblib.dump(search, path := tmp_path_factory.mktemp("forest") / "forest.joblib")
    return path


@pytest.mark.slow
def test_it_is_the_default_and_stands_for_the_original(forest_file):
    model, original = rowcall.load(forest_file), rowcall.load(forest_file, optimize="off")
    assert isinstance(model, OptimizedModel) and not isinstance(original, OptimizedModel)
    for name in ("signature", "classes", "fingerprint", "independence", "thread_safe"):
        assert getattr(model, name) == getattr(original, name)
    assert repr(model) == repr(original) and model.traits.files == original.traits.files
    for source, kind in (forest_file, OptimizedModel), (original, type(original)):
        with rowcall.Engine(source) as engine:
            assert type(engine.replicas[0]) is kind
    inputs = inputs_of(model, table(3)[0])
    np.testing.assert_equal(
        answered(pickle.loads(pickle.dumps(model)), inputs, least=1)[0], original.run(inputs)
    )
    assert list(rowcall.load(forest_file, outputs="label").run(inputs)) == ["label"]


def test_only_the_doubtful_rows_go_to_the_library(monkeypatch):
    x, y = numbers(3)
    estimator = lgb.LGBMClassifier(**LGB).fit(x, np.array(["c", "a", "b"])[y])
    model, sizes = converted(estimator), []
    run = model.wrapped.run
    monkeypatch.setattr(model.wrapped, "run", lambda rows: sizes.append(row_count(rows)) or run(rows))
    model._budget, model.form._most_rows = AuditBudget(np.inf), 64
    x[[3, 150], 0] = np.inf, -1e300
    assert_as_library(model.run({"X": x}), estimator, x, exact=True)
    assert sizes == [2]


def test_a_kernel_that_raises_is_counted_and_logged(forest_file, caplog):
    model = rowcall.load(forest_file)
    model.form.scorer.width = 999
    inputs = inputs_of(model, table(3)[0])
    for _ in range(2):
        np.testing.assert_equal(model.run(inputs), model.wrapped.run(inputs))
    assert model.traits.counters()["kernel_errors"] == 2
    assert [record.levelno for record in caplog.records] == [logging.ERROR]
    assert "raised ValueError" in caplog.text and "999" not in caplog.text.partition("raised")[2]


def test_a_kernels_rows_are_not_probed(forest_file):
    model, sizes = rowcall.load(forest_file), []
    run = model.form.run
    model.form.run = lambda inputs: sizes.append(row_count(inputs)) or run(inputs)
    assert len(rowcall.predict(model, table(3)[0])) == sum(sizes) == 200


def always_audited(model):
    model._budget = AuditBudget(0)
    return model


def test_unseen_categories_are_counted_once(forest_file, caplog):
    model = always_audited(rowcall.load(forest_file))
    assert model.traits.counters() == {"unseen_categories": 0} and not caplog.records
    model.run(inputs_of(model, table(3)[0][:2].assign(shop="new")))
    assert model.traits.counters() == {"unseen_categories": 2}
    assert "never saw" in caplog.text and "'new'" not in caplog.text
    assert not model._budget.allows(0)  # the audit ran


def test_a_mismatch_in_the_audit_falls_back_for_good(forest_file, caplog):
    model = always_audited(rowcall.load(forest_file))
    model.form.scorer._base += 1e-6
    inputs = inputs_of(model, table(3)[0])
    for _ in range(2):
        np.testing.assert_equal(model.run(inputs), model.wrapped.run(inputs))
    assert model.traits.counters()["optimizer_mismatches"] == 1
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


@pytest.mark.parametrize(
    ("estimator", "fault"),
    cases(
        (ensemble.RandomForestRegressor(**FEW), lambda threshold: threshold),
        (ensemble.GradientBoostingRegressor(**FEW), partial(as_if_float32, strict=True)),
        (xgb.XGBRegressor(**XGB), lambda threshold, strict: threshold),
        (xgb.XGBRegressor(**XGB), lambda threshold, strict: as_if_float32(threshold)),
    ),
)
def test_loading_finds_a_fault_that_shows_only_at_thresholds(estimator, fault, monkeypatch, caplog):
    for reader in boosters, estimators:
        monkeypatch.setattr(reader, "as_if_float32", fault)
    model = rowcall.load(estimator.fit(*numbers(1)))
    assert not isinstance(model, OptimizedModel) and model.traits.counters()["optimizer_mismatches"] == 1
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


@pytest.mark.parametrize("broken", range(3))
def test_loading_checks_each_loop(broken, monkeypatch):
    call = Forest.__call__
    monkeypatch.setattr(Forest, "__call__", lambda *given: call(*given) + (given[-1] == broken))
    model = rowcall.load(lgb.LGBMRegressor(**LGB).fit(*numbers(1)))
    assert model.traits.counters()["optimizer_mismatches"] == 1
