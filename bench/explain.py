"""Explanations of flights, against the boosters' own contributions and `shap`. `ROWS=2000` tries it out."""

import os
from functools import partial
from statistics import median

import lightgbm
import numpy as np
import shap
import xgboost
from sklearn.ensemble import RandomForestClassifier

import rowcall
from bench import flights, in_turn, verdict
from bench.tabular import seconds_each

ROWS = int(os.environ.get("ROWS", "100000"))
FOREST_ROWS = max(1, ROWS // 200)  # `shap` takes tens of milliseconds for each
ADDED = [f"contribution_{name}" for name in flights.COLUMNS]


def run():
    print("\nexplain", flush=True)
    table = flights.flights()
    frame = flights.from_frame(table[flights.COLUMNS]).sample(ROWS, random_state=1)
    is_newer = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 4)
    for name in flights.BOOSTERS:
        model, library = rowcall.load(path := flights.model_file(name)), contributions_of(name, path)
        routes = partial(rowcall.predict, model, frame, explain=True, keep=""), partial(library, frame)
        flights.race(f"{name}, {ROWS:,} flights", routes, 12 if is_newer and name == "xgboost" else 25, check)
        race_one_record(name, model, library, frame[:100])

    rows = table.sample(flights.TRAINING_ROWS, random_state=0)
    forest = RandomForestClassifier(100, max_depth=12, random_state=0)
    steps = flights.pipeline("forest")[:-1]
    pipeline = type(steps)([*steps.steps, ("forest", forest)]).fit(rows[flights.COLUMNS], rows["late"])
    explainer, frame = shap.TreeExplainer(forest), frame[:FOREST_ROWS]
    with rowcall.Engine(pipeline) as engine:  # both sides have laid out their trees before the clock starts
        routes = (
            partial(engine.predict, frame, explain=True),
            lambda: explainer.shap_values(pipeline[:-1].transform(frame), check_additivity=False)[:, :, 1],
        )
        flights.race(f"a forest of depth 12, {FOREST_ROWS:,} flights", routes, 10, check)


def contributions_of(name, path):
    """From a frame with categories to the library's contributions, on every core."""
    if name == "lightgbm":
        return partial(lightgbm.Booster(model_file=path).predict, pred_contrib=True)
    booster = xgboost.Booster(model_file=path)
    return lambda rows: booster.predict(xgboost.DMatrix(rows, enable_categorical=True), pred_contribs=True)


def race_one_record(name, model, library, frame):
    """The library gets each row at its quickest: as an array, with its categories already made codes."""
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    rows = model.wrapped.matrix(model.signature.check(records))[:, None]
    if name == "xgboost":
        booster, types = model.wrapped.booster.native, model.wrapped.booster.native.feature_types
        matrix = partial(xgboost.DMatrix, feature_types=types, enable_categorical=True, nthread=1)

        def library(row):
            return booster.predict(matrix(row), pred_contribs=True, validate_features=False)

    with rowcall.Engine(model) as engine:
        check(engine.predict(records[:1], explain=True), library(rows[0]))
        routes = (partial(engine.predict, explain=True), [[each] for each in records]), (library, rows)
        rounds = in_turn(lambda route: seconds_each(*route), routes)
    ours, theirs = (1e6 * median(each) for each in zip(*rounds, strict=True))
    print(f"  {name}, one record: {ours:.0f} µs, and {theirs:.0f} µs in the library")
    verdict("speed over the library", [theirs / ours for ours, theirs in rounds], 3)


def check(ours, theirs):
    theirs = theirs[:, : len(ADDED)]
    np.testing.assert_allclose(np.transpose([ours[name] for name in ADDED]), theirs, rtol=0, atol=1e-4)
