"""A million flights on Spark, warm, against `predict_batch_udf` and MLflow's `spark_udf`."""

import os
import warnings
from statistics import median

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import joblib
import mlflow.sklearn
import numpy as np
import pandas as pd
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions
from pyspark.sql.types import DoubleType
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

import rowcall
from bench import WORK, by_name, verdict
from bench.cache import timed
from bench.flights import COLUMNS, NUMBERS, TRAINING_ROWS, data_files, flights
from bench.pipelines import ordinal
from rowcall.spark.session import started

BATCH = 65_536  # rows that Spark hands to a peer at once, which its default of 10,000 would slow


def run():
    """Each route scores every row, and Spark takes the mean probability of being late."""
    warnings.simplefilter("ignore")
    cores = len(os.sched_getaffinity(0))
    print(f"\nspark-flights: local[{cores}]", flush=True)
    path, folder = WORK / "spark-flights.joblib", WORK / "spark-flights-mlflow"
    if not folder.exists():
        rows = flights().sample(TRAINING_ROWS, random_state=0).astype(dict.fromkeys(NUMBERS, float))
        pipeline = make_pipeline(ordinal(), XGBClassifier()).fit(rows[COLUMNS], rows["late"])
        joblib.dump(pipeline.set_params(xgbclassifier__n_jobs=1), path)
        options = {"pyfunc_predict_fn": "predict_proba", "serialization_format": "cloudpickle"}
        mlflow.sklearn.save_model(pipeline, folder, pip_requirements=[], **options)

    def make_predictor(columns=COLUMNS):
        pipeline = joblib.load(path)

        def predict(month, day, departure, delay, air_time, distance, hour, carrier, origin, dest):
            arrays = month, day, departure, delay, air_time, distance, hour, carrier, origin, dest
            return pipeline.predict_proba(pd.DataFrame(dict(zip(columns, arrays, strict=True))))[:, 1]

        return predict  # Spark counts its parameters

    with started(f"local[{cores}]") as spark:
        spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", BATCH)
        model, frame = rowcall.load(path), spark.read.parquet(str(data_files()[0])).select(COLUMNS)
        batch_udf = predict_batch_udf(make_predictor, return_type=DoubleType(), batch_size=BATCH)
        mlflow_udf = mlflow.pyfunc.spark_udf(spark, str(folder), result_type="array<double>")
        routes = {
            "rowcall": lambda: rowcall.spark.predict(model, frame, keep="").select(
                functions.col("probabilities")[1]
            ),
            "predict_batch_udf": lambda: frame.select(batch_udf(*COLUMNS)),
            "spark_udf": lambda: frame.select(mlflow_udf(functions.struct(*COLUMNS))[1]),
        }

        def mean(route):
            return route().toDF("late").agg(functions.mean("late")).first()[0]

        for route in 2 * [*routes.values()]:  # the JVM takes two passes to warm up
            mean(route)
        rounds = by_name(lambda route: timed(mean, route), routes)
    np.testing.assert_allclose(
        [value for r in rounds for _, value in r.values()], rounds[0]["spark_udf"][1], 1e-6
    )
    print("  " + ", ".join(f"{name} {median(r[name][0] for r in rounds):.2f} s" for name in routes))
    for peer in list(routes)[1:]:
        verdict(f"speed over {peer}", (r[peer][0] / r["rowcall"][0] for r in rounds), 1)
