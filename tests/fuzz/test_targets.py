"""The fuzz targets without atheris, so that they keep up with the code: their seeds, and some mutations."""

import random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_their_mutations(name):
    target, seeds = TARGETS[name]
    seeds, chooser = list(seeds()), random.Random(name)
    for seed in seeds:
        target(seed)
    for seed in chooser.choices(seeds, k=40):
        place = chooser.randrange(len(seed) + 1)
        target(seed[:place] + chooser.randbytes(1) + seed[place + 1 :])
