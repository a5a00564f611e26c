"""Benchmarks. Every claim is a ratio to a peer run in turn, as the median of several rounds."""

import os
from pathlib import Path
from statistics import median

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

WORK = Path(__file__).parent.parent / ".bench"
ROUNDS = int(os.environ.get("ROUNDS", "3"))


def verdict(what, ratios, target, *, at_most=False):
    """`ratios` is one ratio, or one for each round."""
    ratios = list(ratios) if hasattr(ratios, "__iter__") else [ratios]
    ratio, spread = median(ratios), f", from {min(ratios):.2f} to {max(ratios):.2f}" * (len(ratios) > 1)
    met = ratio <= target if at_most else ratio >= target
    bound = "at most" if at_most else "at least"
    print(
        f"  {what}: {ratio:.2f}{spread} (target: {bound} {target}) {'met' if met else 'MISSED'}", flush=True
    )
