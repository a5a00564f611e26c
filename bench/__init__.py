"""Benchmarks. Every claim is a ratio to a peer run in turn, as the median of several rounds."""

import os
from pathlib import Path
from statistics import median

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

WORK = Path(__file__).parent.parent / ".bench"
ROUNDS = int(os.environ.get("ROUNDS", "3"))


def in_turn(measure, routes, rounds=ROUNDS):
    """For each round, what `measure` gives for each route. Every other round runs them backwards."""
    steps = (-1 if number % 2 else 1 for number in range(rounds))
    return [[measure(route) for route in list(routes)[::step]][::step] for step in steps]


def by_name(measure, routes):
    """The same for a dict of routes."""
    return [dict(zip(routes, results, strict=True)) for results in in_turn(measure, routes.values())]


def verdict(what, ratios, target, *, at_most=False):
    """`ratios` is one ratio, or one for each round."""
    ratios = list(ratios) if hasattr(ratios, "__iter__") else [ratios]
    ratio, spread = median(ratios), f", from {min(ratios):.2f} to {max(ratios):.2f}" * (len(ratios) > 1)
    met = ratio <= target if at_most else ratio >= target
    bound = "at most" if at_most else "at least"
    print(
        f"  {what}: {ratio:.2f}{spread} (target: {bound} {target}) {'met' if met else 'MISSED'}", flush=True
    )
