"""Benchmarks. Every claim is a ratio to a peer run in turn, as the median of several rounds."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

WORK = Path(__file__).parent.parent / ".bench"
ROUNDS = int(os.environ.get("ROUNDS", "3"))


def verdict(what, ratio, target, *, at_most=False):
    met = ratio <= target if at_most else ratio >= target
    bound = "at most" if at_most else "at least"
    print(f"  {what}: {ratio:.2f} (target: {bound} {target}) {'met' if met else 'MISSED'}", flush=True)
