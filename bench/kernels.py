"""Boosters on 20,000 rows of a float32 matrix, through an `Engine`, against the fastest tree runtimes."""

import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import lightgbm
import numpy as np
import xgboost
from sklearn.datasets import make_classification

import rowcall
from bench import WORK, by_name, flights, servers, verdict
from bench.tabular import seconds_each

ROWS = 20_000
WEATHER = ["temp", "dewp", "humid", "wind_dir", "wind_speed", "wind_gust", "precip", "pressure", "visib"]
LIGHTGBM = partial(lightgbm.LGBMClassifier, verbose=-1)
PEER = Path(__file__).parent / "peers" / "tree_runtime.py"


def with_weather():
    """17 columns of numbers, some with gaps."""
    weather = flights.read_table("weather").drop_duplicates(["origin", "time_hour"])
    table = flights.flights().sample(flights.TRAINING_ROWS + ROWS, random_state=0)
    table = table.merge(weather[["origin", "time_hour", *WEATHER]], how="left")
    return table[[*flights.NUMBERS, "minute", *WEATHER]].to_numpy(), table["late"].to_numpy()


def dense():
    return make_classification(flights.TRAINING_ROWS + ROWS, 30, n_informative=15, random_state=0)


MODELS = {  # each with its data and its target
    "XGBoost, 100 trees of depth 6": (xgboost.XGBClassifier(), with_weather, 3),
    "XGBoost, 500 of depth 8": (xgboost.XGBClassifier(n_estimators=500, max_depth=8), with_weather, 3),
    "LightGBM, 100 of 31 leaves": (LIGHTGBM(), with_weather, 3),
    "LightGBM, 1,000 of 63 leaves": (LIGHTGBM(n_estimators=1000, num_leaves=63), with_weather, 3),
    "XGBoost, 100 of depth 6, on 30 dense columns": (xgboost.XGBClassifier(), dense, 1.5),
}


def run():
    libraries = [f"xgboost-cpu=={xgboost.__version__}", f"lightgbm=={lightgbm.__version__}"]
    environments = {
        "oneDAL": servers._environment("onedal", ["scikit-learn-intelex", "pandas", *libraries]),
        "lleaves": servers._environment("lleaves", ["lleaves", "llvmlite<0.45"]),
    }
    for number, (title, (estimator, data, target)) in enumerate(MODELS.items()):
        print(f"\nkernels: {title}", flush=True)
        x, y = data()
        x, is_xgboost = np.ascontiguousarray(x, np.float32), isinstance(estimator, xgboost.XGBModel)
        rows, path = x[-ROWS:], WORK / f"kernel{number}.{'ubj' if is_xgboost else 'txt'}"
        estimator.fit(x[:-ROWS], y[:-ROWS])
        (estimator if is_xgboost else estimator.booster_).save_model(path)
        right = estimator.predict_proba(rows)
        with ExitStack() as stack:
            engine = stack.enter_context(rowcall.Engine(path))
            np.testing.assert_array_equal(engine.predict(rows)["probabilities"], right)
            routes = {"rowcall": partial(seconds_each, engine.predict, [rows])}
            routes["the library"] = partial(seconds_each, estimator.predict_proba, [rows])
            # lleaves reads only LightGBM, and compiles a thousand trees for longer than all the rest takes.
            for name in ["oneDAL"] if is_xgboost or estimator.n_estimators > 100 else environments:
                routes[name] = _peer(stack, environments[name], name, path, rows, right[:, 1])
            routes["rowcall"]()  # the engine learns its batch size
            rounds = by_name(lambda route: route(), routes)
        times = (f"{name} {1e9 / ROWS * median(each[name] for each in rounds):,.0f}" for name in routes)
        print(f"  ns a row: {', '.join(times)}")
        ours = [each.pop("rowcall") for each in rounds]
        ratios = (min(theirs.values()) / own for own, theirs in zip(ours, rounds, strict=True))
        verdict("speed over the fastest peer", ratios, target)


def _peer(stack, environment, name, path, rows, right):
    np.save(rows_file := WORK / "kernel-rows.npy", rows)
    answers = WORK / "kernel-answers.npy"
    command = [environment / "bin/python", PEER, name.lower(), path, rows_file, answers]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    assert process.stdout.readline() == b"ready\n"
    if differing := np.count_nonzero(np.abs(np.load(answers) - right) > 1e-4):
        print(f"  {name} differs from the library in {differing:,} rows")

    def seconds():
        process.stdin.write(b"\n")
        process.stdin.flush()
        return float(process.stdout.readline())

    return seconds
