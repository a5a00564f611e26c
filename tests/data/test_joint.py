import itertools
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowcall.data.joint import joint
from rowcall.data.readahead import read_in_order
from rowcall.errors import InvalidInput


def reading_threads():
    return {thread for thread in threading.enumerate() if thread.name == "rowcall-read"}


@pytest.mark.parametrize(
    ("uneven", "expected", "count"),
    [
        ("stop_everyone", ["A0", "B0"], 200),
        ("pass_none", ["A0", "B0", "A1", None, "A2", None], 400),
        ("relocate", ["A0", "B0", "A1", "A2"], 300),
        ("reset", ["A0", "B0", "A1", "B0", "A2", "B0"], 400),
    ],
)
def test_each_policy_gives_its_order_every_time(uneven, expected, count):
    mixed = joint([["A0", "A1", "A2"], ["B0"]], uneven=uneven)
    assert list(mixed) == list(mixed) == expected
    assert list(mixed.stream(1)) == ["B0"]
    assert len(list(joint([range(200), range(100)], uneven=uneven))) == count


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(1, 3))
def test_any_lengths_match_the_standard_library(lengths, prefetch):
    sources = [[(i, j) for j in range(n)] for i, n in enumerate(lengths)]
    rounds = {
        "stop_everyone": zip(*sources, strict=False),
        "pass_none": itertools.zip_longest(*sources),
        "relocate": (filter(None, items) for items in itertools.zip_longest(*sources)),
        "reset": itertools.islice(zip(*map(itertools.cycle, sources), strict=False), max(lengths)),
    }
    for uneven, expected in rounds.items():
        assert list(joint(sources, uneven=uneven, prefetch=prefetch)) == list(itertools.chain(*expected))


def test_none_is_an_item_like_any_other_and_no_sources_give_nothing():
    assert list(joint([[None, None], [], [1]])) == [None, 1, None]
    assert list(joint([])) == []


def test_order_does_not_depend_on_which_source_is_ready_first():
    second_has_ended = threading.Event()

    def slow():
        assert second_has_ended.wait(10)
        yield "A0"

    def quick():
        yield from ["B0", "B1"]
        second_has_ended.set()

    assert list(joint([slow(), quick()])) == ["A0", "B0", "B1"]


@pytest.mark.parametrize("uneven", ["stop_everyone", "pass_none", "relocate"])
def test_an_exception_arrives_in_its_place(uneven):
    def failing():
        yield "B0"
        raise KeyError("B1")

    seen = []
    with pytest.raises(KeyError, match="B1"):
        for item in joint([["A0", "A1", "A2"], failing()], uneven=uneven):
            seen.append(item)
    assert seen == ["A0", "B0", "A1"]


def test_leaving_early_stops_the_threads_within_the_read_ahead():
    before, counters = reading_threads(), [itertools.count(), itertools.count()]
    for _ in joint(counters, prefetch=3):
        assert len(reading_threads() - before) == 2
        break
    assert reading_threads() <= before
    assert all(next(counter) <= 4 for counter in counters)


def test_what_cannot_be_repeated_is_refused():
    with pytest.raises(InvalidInput, match="source 1 is an iterator"):
        joint([[1], iter([2])], uneven="reset")
    with pytest.raises(InvalidInput, match="source 0 gave no items"):
        list(joint([[], [1]], uneven="reset"))
    once = joint([iter([1])])
    assert list(once) == [1]
    with pytest.raises(InvalidInput, match="read already"):
        list(once)

    class SecretlyOnce:
        items = iter([1])

        def __iter__(self):
            return self.items

    with pytest.raises(InvalidInput, match="source 1 gave no items"):
        list(joint([[1, 2], SecretlyOnce()], uneven="reset"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: joint([[1]], uneven="cycle"), "'relocate'"),
        (lambda: joint([[1]], prefetch=0), "prefetch"),
        (lambda: joint([1, 2]), "source 0: expected an iterable"),
        (lambda: joint([[1]]).stream(1), "one of the 1 sources"),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises(InvalidInput, match=message):
        call()


def test_many_sources_share_a_few_threads_and_keep_their_order():
    before, most = reading_threads(), 0
    items = read_in_order(([i, i] for i in range(300)), threads=3, depth=1)
    for item, expected in zip(items, sorted([*range(300)] * 2), strict=True):
        assert item == expected
        most = max(most, len(reading_threads() - before))
    assert 1 < most <= 3


def test_joint_does_not_import_pyarrow():
    code = "import sys, rowcall.data.joint; sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
