"""What a Spark job reads: a DataFrame, or files, whose rows never pass through the JVM."""

from collections.abc import Sequence

from pyspark.sql import SparkSession

from rowcall.data.streams import are_paths
from rowcall.errors import InvalidInput
from rowcall.jobs.parts.shares import Piece, share_count
from rowcall.spark import session
from rowcall.tensors import listed


def is_frame(data: object, **for_files: object) -> bool:
    """False for paths. Anything else is refused, as is an option that does not suit the data."""
    if hasattr(type(data), "mapInArrow"):
        if given := [name for name, value in for_files.items() if value is not None]:
            raise InvalidInput(f"{listed(given)}: expected with paths only, got a DataFrame")
        return True
    if not are_paths(data):
        raise InvalidInput(
            f"expected a Spark DataFrame or paths, got a {type(data).__module__}.{type(data).__name__}"
        )
    partitions = for_files["partitions"]
    if partitions is not None and (not isinstance(partitions, int) or partitions < 1):
        raise InvalidInput(f"partitions: expected a whole number from 1 up, got {partitions!r}")
    return False


def task_count(spark: SparkSession, pieces: Sequence[Piece], partitions: int | None) -> int:
    return partitions or (1 if len(pieces) < 2 else share_count(pieces, session.cores(spark)))
