"""`rowcall.spark.evaluate` against `predict_batch_udf` with Spark's evaluator, warm, on the files job."""

import os
import warnings
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.types import DoubleType

import rowcall
from bench import ROUNDS, WORK, by_name, files, verdict
from bench.cache import timed
from rowcall.spark.session import small_batches, started

METRICS = {"accuracy": "accuracy", "f1_weighted": "f1", "precision_weighted": "weightedPrecision"}


def run():
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    cores = len(os.sched_getaffinity(0))
    print(f"\nspark: local[{cores}]", flush=True)
    path, data, _ = files.job()
    os.environ.setdefault("PYSPARK_SUBMIT_ARGS", "--driver-memory 4g pyspark-shell")

    def make_predictor():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        return lambda pixels: session.run(["label"], {"X": pixels})[0].ravel().astype(float)

    with started(f"local[{cores}]") as spark:
        model, frame = rowcall.load(path), spark.read.parquet(str(data))
        udf = predict_batch_udf(
            make_predictor, return_type=DoubleType(), batch_size=1024, input_tensor_shapes=[[784]]
        )

        def peer(names):
            scored = frame.select(udf("pixels").alias("prediction"), frame.label.cast("double"))
            return [MulticlassClassificationEvaluator(metricName=METRICS[n]).evaluate(scored) for n in names]

        def ours(source, names, **options):
            report = rowcall.spark.evaluate(model, source, label="label", metrics=names, **options)
            return [report[name] for name in names]

        routes = {
            "predict_batch_udf": peer,
            "from a DataFrame": lambda names: ours(frame, names),
            "from Parquet paths": lambda names: ours(data, names),
        }
        for route in 2 * [*routes.values()]:  # the JVM takes two passes to warm up
            route(["accuracy"])
        for names, targets in ((["accuracy"], (2, 4)), (list(METRICS), (4, 8))):
            rounds = by_name(lambda route, names=names: timed(route, names), routes)
            for results in rounds:
                for _, values in results.values():
                    np.testing.assert_allclose(values, results["predict_batch_udf"][1], atol=1e-4)
            times = ", ".join(f"{name} {median(r[name][0] for r in rounds):.2f} s" for name in routes)
            print(f"  {len(names)} of the metrics: {times}")
            for name, target in zip(list(routes)[1:], targets, strict=True):
                verdict(f"speed {name}", (r["predict_batch_udf"][0] / r[name][0] for r in rounds), target)

        def ignore(batches):
            yield pa.record_batch({"rows": [sum(batch.num_rows for batch in batches)]})

        def handed_over():
            with small_batches(spark):
                assert sum(row[0] for row in frame.mapInArrow(ignore, "rows long").collect()) == files.ROWS

        floor = median(timed(handed_over)[0] for _ in range(ROUNDS))
        print(f"  the DataFrame's rows, to a Python function that ignores them: {floor:.2f} s")

        pq.write_table(pa.table(next(pq.ParquetFile(data).iter_batches(1))), WORK / "one-row.parquet")
        tasks = 64
        seconds = median(
            timed(lambda: ours(WORK / "one-row.parquet", ["accuracy"], partitions=tasks))[0]
            for _ in range(ROUNDS)
        )
        print(f"  a task with no rows, merging included: {seconds * cores / tasks:.3f} s of a core")
