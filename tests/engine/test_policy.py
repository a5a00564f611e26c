import numpy as np
import pytest

from rowcall import DeadlineExceeded, Overloaded
from rowcall.engine.batching.backlog import Backlog
from rowcall.engine.batching.batch_sizer import BatchSizer
from rowcall.engine.deadlines import Deadlines
from rowcall.engine.request import Request
from rowcall.models.config import ModelConfig
from rowcall.tensors import Rows


def request(rows=1, width=1):
    return Request(
        Rows.measure({"x": np.broadcast_to(np.uint8(0), (rows, width))}, rows),
        (width,),
        ("y",),
        lambda _: None,
    )


@pytest.mark.parametrize(
    ("a_call", "a_row", "row_bytes", "limit"),
    [
        (1e-5, 1e-7, 256, 4096),  # tiny: as many as allowed
        (1e-5, 1e-5, 600_000, 32),  # images: bounded in bytes
        (1e-3, 5e-3, 800, 16),  # a transformer: batching gains little, so batches stay short
        (1e-3, 1.0, 800, 1),
        (0.2, 1e-5, 256, 4096),  # a costly call: long batches pay
    ],
)
def test_the_batch_size_settles_from_run_time(a_call, a_row, row_bytes, limit):
    sizer, limits = BatchSizer(row_bytes, None), []
    for _ in range(40):
        sizer.record(sizer.limit, a_call + a_row * sizer.limit)
        limits.append(sizer.limit)
    assert set(limits[-10:]) == {limit}


def test_rows_are_due_at_once_unless_max_wait_asks():
    for max_wait, due in ((0, 100), (2, 102)):
        backlog = Backlog(ModelConfig(max_wait=max_wait))
        backlog.add(request(), now=100)
        assert backlog.next_group(due - 0.001) is None
        assert backlog.next_group(due) is not None


def test_costly_rows_are_shared_among_workers_and_cheap_ones_are_not():
    for seconds, taken in ((0.01, 4), (1e-6, 8)):
        backlog = Backlog(ModelConfig())
        for _ in range(8):
            backlog.add(request(), now=0)
        group = backlog.next_group(0)
        group.sizer.record(1, seconds)
        assert len(backlog.take(group, workers=2, running_cost=0)) == taken


def test_a_large_request_gives_each_worker_as_many_equal_parts():
    backlog = Backlog(ModelConfig(max_batch=40))
    backlog.add(request(100), now=0)
    group = backlog.next_group(0)
    assert [backlog.take(group, workers=2, running_cost=50)[0].rows for _ in range(4)] == [25] * 4


def test_the_callers_of_a_long_batch_get_a_moment_to_come_back():
    backlog = Backlog(ModelConfig())
    backlog.add(request(), now=0)
    backlog.take(group := backlog.next_group(0), workers=1, running_cost=0)
    backlog.answered(group, cost=2, seconds=1, now=1)
    backlog.add(request(), now=1)
    assert backlog.next_group(1.004) is None and backlog.next_due() == 1.005
    backlog.add(request(), now=1)
    assert backlog.next_group(1) is group


def test_a_gpu_gets_few_batch_sizes():
    backlog, sizes = Backlog(ModelConfig(max_batch=100), on_gpu=True), []
    for _ in range(177):
        backlog.add(request(), now=0)
    while group := backlog.next_group(0):
        sizes.append(len(backlog.take(group, workers=1, running_cost=0)))
    assert sizes == [100, 64, 8, 5]


def test_the_queue_is_bounded_in_bytes_too():
    backlog = Backlog(ModelConfig())
    backlog.add(large := request(width=600 << 20), now=0)
    with pytest.raises(Overloaded, match="600 MiB"):
        backlog.add(request(width=600 << 20), now=0)
    backlog.remove(large)
    backlog.add(request(width=600 << 20), now=0)


def test_deadlines_fall_in_order_and_spare_the_answered():
    now = 0
    deadlines = Deadlines(lambda: now)
    late, soon, answered = requests = [request() for _ in range(3)]
    for each, timeout in zip(requests, (2000, 1000, 1000), strict=True):
        deadlines.watch(each, timeout)
    answered.finish({})
    now = 1500
    deadlines.expire()
    assert (late.open, type(soon.error), answered.error) == (True, DeadlineExceeded, None)
    late.finish({})
    deadlines.close()


@pytest.mark.parametrize(
    ("fixed", "a_row", "row_bytes", "most"),
    [(1e-4, 2e-7, 80, 65_536), (0.2, 1e-6, 80, 65_536), (0, 0.002, 80, 64), (1e-4, 2e-7, 1 << 16, 512)],
)
def test_in_bulk_only_cheap_narrow_rows_get_large_batches(fixed, a_row, row_bytes, most):
    sizer, limits = BatchSizer(row_bytes, None, bulk=True), []
    for _ in range(20):
        sizer.record(sizer.limit, fixed + a_row * sizer.limit)
        limits.append(sizer.limit)
    assert max(limits) == most
    assert limits.index(most) < (3 if fixed < 0.1 else 13)
