"""Metrics that merge exactly: any batching or sharding of the same rows gives the same bits."""

from rowcall.metrics.comparison import Comparison
from rowcall.metrics.evaluation import Evaluation
from rowcall.metrics.options import Metric, Options
from rowcall.metrics.report.comparison_report import ComparisonReport
from rowcall.metrics.report.report import Report
from rowcall.metrics.report.tables import Table
from rowcall.metrics.task.reader import BadRow

__all__ = ["BadRow", "Comparison", "ComparisonReport", "Evaluation", "Metric", "Options", "Report", "Table"]
