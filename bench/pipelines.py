"""Pipelines as teams ship them, on the flights table, against their own `predict_proba`.

`MODELS=calibrated,voting` runs those whose names hold one of these words.
"""

import logging
import os
import warnings
from statistics import median

import joblib
import numpy as np
from catboost import CatBoostClassifier
from imblearn.pipeline import make_pipeline as make_sampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, feature_selection, linear_model, model_selection, naive_bayes, svm
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from xgboost import XGBClassifier

import rowcall
from bench import WORK, in_turn, verdict
from bench.flights import COLUMNS, NUMBERS, STRINGS, TRAINING_ROWS, flights, seconds_of
from bench.tabular import seconds_each

ROWS = 200_000
METHODS = {"probabilities": "predict_proba", "scores": "decision_function", "prediction": "predict"}


def one_hot(*steps):
    return columns(make_pipeline(SimpleImputer(), *steps), pre.OneHotEncoder(handle_unknown="ignore"))


def ordinal(numbers="passthrough"):
    return columns(numbers, pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1))


def target_encoded():
    return columns("passthrough", pre.TargetEncoder())


def columns(numbers, strings):
    return make_column_transformer((numbers, NUMBERS), (strings, STRINGS))


def logistic():
    return linear_model.LogisticRegression(max_iter=300)


def light():
    return LGBMClassifier(verbose=-1)


def forest():
    return ensemble.RandomForestClassifier(max_depth=12, n_jobs=-1, random_state=0)


def members():
    return [("logistic", logistic()), ("xgboost", XGBClassifier()), ("lightgbm", light())]


def scaled(last):
    return make_pipeline(one_hot(pre.StandardScaler()), last)


def frozen(rows, late):
    inner = make_pipeline(target_encoded(), XGBClassifier()).fit(rows[::2], late[::2])
    return CalibratedClassifierCV(FrozenEstimator(inner), method="isotonic").fit(rows[1::2], late[1::2])


def in_float32(rows, late):
    return make_pipeline(ordinal(pre.StandardScaler()), XGBClassifier()).fit(narrow(rows), late)


def narrow(rows):
    return rows.astype(dict.fromkeys(NUMBERS, np.float32))


def with_speed(rows):
    return rows.assign(air_time=rows["distance"] / rows["air_time"])


def pipelines():
    """An estimator to fit, or a function that fits one."""
    logs = make_pipeline(pre.FunctionTransformer(np.arcsinh), pre.StandardScaler())
    both = make_union(pre.StandardScaler(), pre.Binarizer(threshold=15))
    return {
        "target encoder, XGBoost": make_pipeline(target_encoded(), XGBClassifier()),
        "target encoder, pandas output, LightGBM": make_pipeline(target_encoded(), light()).set_output(
            transform="pandas"
        ),
        "target encoder, histogram boosting": make_pipeline(
            target_encoded(), ensemble.HistGradientBoostingClassifier()
        ),
        "scorecard of bins": make_pipeline(one_hot(pre.KBinsDiscretizer(10)), logistic()),
        "power transformer, logistic": make_pipeline(one_hot(pre.PowerTransformer()), logistic()),
        "ufunc, selector, logistic": make_pipeline(
            one_hot(logs), feature_selection.SelectKBest(k=40), logistic()
        ),
        "feature union, forest": make_pipeline(ordinal(make_pipeline(SimpleImputer(), both)), forest()),
        "float32, XGBoost": in_float32,
        "calibrated XGBoost, five folds": CalibratedClassifierCV(
            make_pipeline(ordinal(), XGBClassifier()), method="isotonic"
        ),
        "calibrated linear SVM": scaled(CalibratedClassifierCV(svm.LinearSVC())),
        "calibrated and frozen": frozen,
        "fixed threshold, forest": model_selection.FixedThresholdClassifier(
            make_pipeline(ordinal(), forest()), threshold=0.2
        ),
        "tuned threshold, LightGBM": model_selection.TunedThresholdClassifierCV(
            make_pipeline(ordinal(), light()), cv=2
        ),
        "soft voting": scaled(ensemble.VotingClassifier(members(), voting="soft")),
        "stacking": scaled(ensemble.StackingClassifier(members(), cv=2)),
        "grid search, logistic": model_selection.GridSearchCV(
            scaled(logistic()), {"logisticregression__C": [0.1, 1]}, cv=2
        ),
        "undersampling, XGBoost": make_sampling_pipeline(
            one_hot(), RandomUnderSampler(random_state=0), XGBClassifier()
        ),
        "isolation forest": make_pipeline(ordinal(SimpleImputer()), ensemble.IsolationForest(random_state=0)),
        "Tweedie regressor": scaled(linear_model.TweedieRegressor(power=1.5)),
        "log target, LightGBM": TransformedTargetRegressor(
            make_pipeline(ordinal(), LGBMRegressor(verbose=-1)), func=np.log1p, inverse_func=np.expm1
        ),
        "quantile transformer, logistic": make_pipeline(one_hot(pre.QuantileTransformer()), logistic()),
        "own function, LightGBM": make_pipeline(
            pre.FunctionTransformer(with_speed), target_encoded(), light()
        ),
        "naive Bayes": make_pipeline(ordinal(SimpleImputer()), naive_bayes.GaussianNB()),
        "calibrated CatBoost": CalibratedClassifierCV(
            CatBoostClassifier(100, cat_features=tuple(STRINGS), verbose=0, allow_writing_files=False),
            ensemble=False,
            cv=2,
        ),
    }


def run():
    print("\npipelines: times the library's speed, for one record and for 200,000 rows", flush=True)
    warnings.simplefilter("ignore")
    logging.getLogger("rowcall").setLevel(logging.ERROR)  # a few airports are not among the training rows
    table, whole, others = flights(), [], []
    training, rows = table.sample(TRAINING_ROWS, random_state=0), table[COLUMNS].sample(ROWS, random_state=1)
    chosen = os.environ.get("MODELS", "").split(",")
    for name, estimator in pipelines().items():
        if any(word in name for word in chosen):
            if not (path := WORK / f"pipeline-{name.replace(' ', '-')}.joblib").exists():
                joblib.dump(getattr(estimator, "fit", estimator)(training[COLUMNS], training["late"]), path)
            own = narrow(rows) if "float32" in name else rows
            model = rowcall.load(path, example=own[:50] if "own function" in name else None)
            ratios = race(model, joblib.load(path), own)
            (whole if model.traits.form == "the kernel" else others).append(ratios)
            print(f"  {name:<42}{ratios[0]:7.1f}{ratios[1]:7.1f}   {model.traits.form}", flush=True)
    print(f"  {len(whole)} of {len(whole) + len(others)} are converted whole")
    for place, (what, target) in enumerate({"one record": 15, f"{ROWS:,} rows": 2}.items()):
        if ratios := [each[place] for each in whole]:
            verdict(f"{what}, the median", median(ratios), target)
            verdict(f"{what}, the lowest", min(ratios), target)
        if others:
            verdict(f"{what}, the lowest of the others", min(each[place] for each in others), 0.9)


def race(model, estimator, rows):
    """Each gets one row in its own usual form: a record, or a data frame."""
    output = next(spec.name for spec in model.signature.outputs if spec.name in METHODS)
    library, frames = getattr(estimator, METHODS[output]), [rows[n : n + 1] for n in range(100)]
    records = [frame.to_dict("records") for frame in frames]
    ours = np.stack(rowcall.predict(model, rows[:5000], keep="")[output].to_numpy())
    np.testing.assert_allclose(ours, library(rows[:5000]), rtol=0, atol=1e-6)
    with rowcall.Engine(model) as engine:
        seconds_each(engine.predict, records)  # the engine learns its batch size
        single = in_turn(lambda route: seconds_each(*route), [(engine.predict, records), (library, frames)])
    bulk = in_turn(seconds_of, [lambda: rowcall.predict(model, rows, keep=""), lambda: library(rows)])
    return [median(theirs / ours for ours, theirs in rounds) for rounds in (single, bulk)]
