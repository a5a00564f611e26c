"""Metrics that merge exactly: any batching or sharding of the same rows gives the same bits."""

from rowcall.metrics.comparison import Comparison
from rowcall.metrics.evaluation import Evaluation
from rowcall.metrics.options import Metric, Options
from rowcall.metrics.reader import BadRow
from rowcall.metrics.report import Report
from rowcall.metrics.tables import Table
from rowcall.metrics.verdict import ComparisonReport

__all__ = ["BadRow", "Comparison", "ComparisonReport", "Evaluation", "Metric", "Options", "Report", "Table"]
