"""`rowcall.joint`: several sources of different lengths, read in turn."""

from collections.abc import Generator, Iterable, Iterator
from typing import Generic, Literal, TypeVar, get_args, overload

from rowcall.data.readahead import End, ReadAhead, read_in_order
from rowcall.errors import InvalidInput
from rowcall.tensors import listed

T = TypeVar("T")
Uneven = Literal["stop_everyone", "pass_none", "relocate", "reset"]


class Joint(Generic[T]):
    """What `joint` returns. Each iteration is a fresh pass, with threads of its own."""

    def __init__(self, sources: Iterable[Iterable[T]], uneven: str, prefetch: int) -> None:
        self._sources = list(sources)
        self._uneven = uneven
        self._prefetch = prefetch
        self._consumed: set[int] = set()
        if uneven not in get_args(Uneven):
            raise InvalidInput(f"uneven: expected one of {listed(get_args(Uneven))}, got {uneven!r}")
        if not isinstance(prefetch, int) or prefetch < 1:
            raise InvalidInput(f"prefetch: expected a whole number of at least 1, got {prefetch!r}")
        for index, source in enumerate(self._sources):
            if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
                raise InvalidInput(f"source {index}: expected an iterable, got {type(source).__name__}")
            if uneven == "reset" and isinstance(source, Iterator):
                raise _one_shot(index, "uneven='reset' must start it again")

    def stream(self, index: int) -> Generator[T, None, None]:
        """One source's own items, once and read ahead, whatever `uneven` is."""
        if not 0 <= index < len(self._sources):
            raise InvalidInput(f"expected the index of one of the {len(self._sources)} sources, got {index}")
        return read_in_order([self._claim(index)], threads=1, depth=self._prefetch)

    def __iter__(self) -> Generator[T, None, None]:
        sources = [self._claim(index) for index in range(len(self._sources))]
        readers = [ReadAhead(source, self._prefetch) for source in sources]
        ended: set[int] = set()
        first = True
        try:
            while True:
                # A round is taken whole before any of it is given out, so the counts cannot depend on
                # the order of the sources. An exception counts as an item.
                items = [reader.take() for reader in readers]
                exhausted = [i for i, item in enumerate(items) if isinstance(item, End) and not item.error]
                if exhausted and first and self._uneven == "reset":
                    raise _empty(exhausted[0])
                ended.update(exhausted)
                if len(ended) == len(readers) or (exhausted and self._uneven == "stop_everyone"):
                    return
                for index, item in enumerate(items):
                    if index in exhausted and self._uneven == "reset":
                        ReadAhead.stop([readers[index]])
                        readers[index] = ReadAhead(sources[index], self._prefetch)
                        item = readers[index].take()
                    if not isinstance(item, End):
                        yield item
                    elif item.error:
                        raise item.error
                    elif self._uneven == "reset":
                        raise _empty(index)
                    elif self._uneven == "pass_none":
                        yield None  # type: ignore[misc]  # `joint`'s overloads put None into T.
                first = False
        finally:
            ReadAhead.stop(readers)

    def _claim(self, index: int) -> Iterable[T]:
        source = self._sources[index]
        if isinstance(source, Iterator):
            if index in self._consumed:
                raise _one_shot(index, "it has been read already")
            self._consumed.add(index)
        return source


def _one_shot(index: int, why: str) -> InvalidInput:
    return InvalidInput(
        f"source {index} is an iterator, which can be read only once, and {why}: "
        "pass a list, or an object whose __iter__ starts afresh"
    )


def _empty(index: int) -> InvalidInput:
    return InvalidInput(
        f"source {index} gave no items, so uneven='reset' cannot repeat it: leave it out, or use 'relocate'"
    )


@overload
def joint(
    sources: Iterable[Iterable[T]],
    *,
    uneven: Literal["stop_everyone", "relocate", "reset"] = ...,
    prefetch: int = ...,
) -> Joint[T]: ...
@overload
def joint(sources: Iterable[Iterable[T]], *, uneven: str, prefetch: int = ...) -> Joint[T | None]: ...
def joint(
    sources: Iterable[Iterable[T]], *, uneven: str = "relocate", prefetch: int = 4
) -> Joint[T] | Joint[T | None]:
    """The items of `sources` in turn, in whole rounds, each source read up to `prefetch` items ahead.

    `uneven` says what happens when a source ends before the others: "stop_everyone" ends with the last
    whole round, "pass_none" gives None in its turn, "relocate" goes on without it, and "reset" starts it
    again until the longest has ended.
    """
    return Joint(sources, uneven, prefetch)
