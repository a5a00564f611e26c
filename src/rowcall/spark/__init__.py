"""`predict` and `evaluate` on Apache Spark. Each partition runs the local jobs' own code."""

from rowcall.errors import MissingExtra

try:
    import pyspark  # noqa: F401
except ImportError:
    raise MissingExtra("Spark needs the extra: in rowcall's clone, run pip install '.[spark]'") from None

from rowcall.spark.evaluation import evaluate
from rowcall.spark.prediction import predict

__all__ = ["evaluate", "predict"]
