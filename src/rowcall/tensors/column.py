"""What a table's column is, beyond the type and shape of its tensor."""

from dataclasses import dataclass

from rowcall.tensors.times import TimeType


@dataclass(frozen=True)
class Column:
    """What a model says of a tensor beyond its type, most of all one that was trained on a table."""

    by_name: bool = False  # no column of another name can stand in
    takes_missing: bool = False  # as NaN among floats, and as "" among strings
    categories: frozenset[str] = frozenset()  # the strings that it was trained on
    takes_integers: bool = False  # among strings, 7 is the same as "7", and True as "1"
    underscores: bool = False  # an underscore in its name may have been a space in training
    time: TimeType | None = None  # its strings are dates or timestamps
    columns: tuple[str, ...] = ()  # in a job, it is these columns and no others
    json_sample: bytes = b"[]"  # for the type `json`: a list of values that show its fields and their types
    is_category: bool = False  # its strings are names from a short list, and not documents
