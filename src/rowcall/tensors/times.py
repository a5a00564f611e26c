"""Dates and timestamps. A tensor holds them as ISO 8601 text, and None where one is missing."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowcall.errors import InvalidInput


@dataclass(frozen=True)
class TimeType:
    """The type in which a model gets them."""

    unit: str  # "D" for dates, or "s", "ms", "us" or "ns"
    zone: str | None = None

    @classmethod
    def of(cls, values: Any) -> "TimeType | None":
        """That of an array or a pandas column, if it holds dates or timestamps."""
        if values.dtype.kind != "M" and (values.dtype != object or not _any_time(np.asarray(values))):
            return None
        import pyarrow as pa

        try:
            kind = pa.array(values if values.ndim == 1 else values.ravel(), from_pandas=True).type
        except pa.ArrowException as error:
            raise InvalidInput(f"expected dates, or timestamps in s, ms, us or ns: {error}") from None
        return cls("D") if pa.types.is_date(kind) else cls(kind.unit, kind.tz)

    def __str__(self) -> str:
        if self.unit == "D":
            return "a date such as '2024-05-31'"
        zone = "with a zone, such as '2024-05-31T14:30:00Z'"
        return f"a time {zone if self.zone else 'without a zone, such as ' + repr('2024-05-31T14:30:00')}"

    @property
    def sample(self) -> str:
        return "2024-05-31" if self.unit == "D" else "2024-05-31T14:30:00" + "Z" * bool(self.zone)

    def parse(self, text: NDArray[Any], what: str) -> Any:
        """A flat Arrow array. Nothing is rounded, and no zone is added or dropped."""
        import pyarrow as pa

        items = text.ravel().tolist()
        try:
            return self._parse(items)
        except pa.ArrowInvalid:
            while len(items) > 1:
                try:
                    self._parse(half := items[: len(items) // 2])
                    items = items[len(half) :]
                except pa.ArrowInvalid:
                    items = half
            precision = f", in whole {self.unit}" * (self.unit != "D" and "." in items[0])
            raise InvalidInput(f"{what}: expected {self}{precision}, got {items[0]!r:.60}") from None

    def as_numpy(self, text: NDArray[Any], what: str) -> NDArray[Any]:
        """As datetime64, which is in UTC if there is a zone."""
        return np.array(self.parse(text, what).to_numpy(zero_copy_only=False)).reshape(text.shape)

    def as_pandas(self, text: NDArray[Any], what: str) -> Any:
        return self.parse(text, what).to_pandas().copy()

    def _parse(self, items: list[str]) -> Any:
        import pyarrow as pa
        import pyarrow.compute as pc

        text = pa.array([item or None for item in items], pa.string())
        # Arrow refuses more digits than the unit has, even zeros.
        text = pc.replace_substring_regex(text, r"(?:(\.\d*[1-9])0+|\.0+)($|[Z+-])", r"\1\2")
        if self.unit != "D":
            return text.cast(pa.timestamp(self.unit, self.zone))
        return pc.replace_substring_regex(text, r"[T ]00:00(:00)?$", "").cast(pa.date32())


def with_times_as_text(value: Any) -> Any:
    """`value` with each date or timestamp as text. Other elements stay, for a cast to judge."""
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.array(None), with_times_as_text(value.data))
    if hasattr(value, "to_arrow"):  # Polars
        value = value.to_arrow()
    if type(value).__module__.startswith("pyarrow"):  # as NumPy's type, they would lose their zone
        return arrow_times_as_text(value).to_pylist()
    if getattr(value, "dtype", None) is not None and (array := np.asarray(value)).dtype.kind == "M":
        return np.where(np.isnat(array), np.array(None), np.datetime_as_string(array).astype(object))
    boxed = np.asarray(value, dtype=object)
    return np.frompyfunc(_as_text, 1, 1)(boxed) if _any_time(boxed) else boxed


def arrow_times_as_text(column: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_timestamp(column.type) and column.type.tz:  # Arrow would cut an offset's seconds
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    is_time = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
    return column.cast(pa.string()) if is_time else column


def _any_time(boxed: NDArray[Any]) -> bool:
    return any(issubclass(kind, datetime.date | np.datetime64) for kind in set(map(type, boxed.flat)))


def _as_text(item: Any) -> Any:
    if not isinstance(item, datetime.date | np.datetime64):
        return item
    if item != item:  # NaT
        return None
    if getattr(item, "tzinfo", None):
        item = item.astimezone(datetime.UTC)  # type: ignore[union-attr]
    return item.isoformat() if isinstance(item, datetime.date) else str(item)
