"""`predict` and `evaluate` on Apache Spark. Each task runs one part of the same job that runs locally."""

from rowcall.errors import needs_extra

with needs_extra("spark", "Spark"):
    import pyspark  # noqa: F401

from rowcall.spark.evaluation import evaluate
from rowcall.spark.prediction import predict

__all__ = ["evaluate", "predict"]
