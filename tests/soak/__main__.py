"""`python -m tests.soak [SECONDS] [SEED]`: every kind of fault at once, against servers on 127.0.0.1.

It needs Linux, whose /proc tells what a process holds.
"""

import os
import sys
import tempfile
from pathlib import Path


def main(seconds=600, seed=0):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from tests.soak.rounds import soak

    rounds = max(3, seconds // 30)
    with tempfile.TemporaryDirectory(prefix="rowcall-soak-") as folder:
        try:
            results = soak(Path(folder), rounds, seconds / rounds, seed)
        except BaseException:
            for log in Path(folder).glob("*/server.log"):
                notices = [line for line in log.read_text().splitlines() if " 127.0.0.1 " not in line]
                print(f"\nThe end of {log.parent.name}'s log:", *notices[-20:], sep="\n")
            raise
    for name, counts in results.items():
        print(
            f"\nThe server {name!r}:",
            *(f"{n:>10,} {event}" for event, n in sorted(counts.items())),
            sep="\n",
        )
    print("\nNo wrong answer, hang, unexcused failure or growth.")


main(*map(int, sys.argv[1:]))
