import numpy as np
import pytest

from rowcall import Engine
from rowcall.errors import OutOfMemory
from tests.doubles import WAIT, Scaler, occupied, rows

HUGE = 999  # a row that fits no memory


class Cramped(Scaler):
    """It has room for so many values at once."""

    def __init__(self, room, **options):
        super().__init__(**options)
        self.room, self.refused = room, []

    def run(self, inputs):
        if inputs["x"].size > self.room or HUGE in inputs["x"]:
            self.refused.append(len(inputs["x"]))
            raise OutOfMemory("the device is full")
        return super().run(inputs)


@pytest.mark.parametrize("options", [{}, {"max_batch": 64}, {"mode": "sequential"}, {"mode": "inplace"}])
@pytest.mark.parametrize("fit", [1, 5])
def test_a_large_request_is_split_until_it_fits_and_later_ones_start_there(options, fit):
    model, x = Cramped(2 * fit), rows(*range(101))
    with Engine(model, workers=1, **options) as engine:
        assert np.array_equal(engine.predict(x)["y"], 2 * x)
        refused = list(model.refused)
        for _ in range(5):
            assert np.array_equal(engine.predict(x)["y"], 2 * x)
        stats = engine.stats()
    assert model.refused == refused == sorted(set(refused), reverse=True)
    assert max(map(len, model.batches[-30:])) > fit / 2
    assert (stats.rows_computed, stats.batches) == (606, len(model.batches))


def test_each_shape_has_its_own_ceiling():
    model = Cramped(32)
    with Engine(model, workers=1, max_batch=32) as engine:
        engine.predict(rows(*range(32), width=16))
        engine.predict(rows(*range(32), width=1))
    assert list(map(len, model.batches)) == [2] * 16 + [32]


def test_a_row_that_never_fits_fails_alone_and_shrinks_no_later_batch():
    engine, model, _ = occupied(Cramped(16, held=True), max_batch=16)
    with engine:
        futures = [engine.submit(rows(x)) for x in (1, 2, HUGE, 3, 4)]
        model.gate.set()
        assert isinstance(futures.pop(2).exception(WAIT), OutOfMemory)
        assert [future.result(WAIT)["y"][0, 0] for future in futures] == [2, 4, 6, 8]
        engine.predict(rows(*range(8)))
    assert len(model.batches[-1]) == 8


def test_a_coupled_request_is_never_split():
    model = Cramped(4)
    model.independence = "coupled"
    with Engine(model) as engine, pytest.raises(OutOfMemory):
        engine.predict(rows(1, 2, 3))
    assert (model.refused, model.batches) == ([3], [])
