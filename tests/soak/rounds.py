"""Rounds of all the actors at once, with a check of each server's resources between rounds."""

import threading
import time
from contextlib import ExitStack, suppress

import numpy as np

from tests.soak import actors, fleet, rollout
from tests.soak.capture import check_capture
from tests.soak.protocols import PATIENCE
from tests.soak.server import CACHE_SIZE, started

# The threads of each actor, and the seconds that one rests between its turns.
CAST = {
    actors.good: (2, 0),
    actors.large: (1, 0.3),
    actors.bad_input: (1, 0.2),
    actors.malformed: (1, 0.2),
    actors.vanish: (1, 0.1),
    actors.rough_http2: (1, 0.2),
    actors.trickle: (1, 0.1),
    actors.stall: (1, 0),
    actors.swap: (1, 0),
    actors.flood: (1, 0),
    actors.kill_worker: (1, 0),
    rollout.call: (1, 0.1),
    rollout.roll: (1, 0),
}
SERVERS = {"threads": (), "processes": ("--processes",)}
# What a warm server may gain: pools of threads and the heap grow on demand, and the cache has up to 16 files.
SLACK = {"threads": 8, "descriptors": 20, "MiB": 40}


def play(servers, seconds, seed):
    """Every actor has at least one turn, however slow the machine is."""
    over, faults, threads = threading.Event(), [], []

    def act(actor, server, rest, random):
        try:
            actor(server, random, over)
            while not over.wait(rest):
                actor(server, random, over)
        except Exception as error:
            faults.append(error)
            over.set()

    for server in servers:
        for actor, (copies, rest) in (server.cast or CAST).items():
            for _ in range(copies):
                arguments = actor, server, rest, np.random.default_rng([*seed, len(threads)])
                threads.append(threading.Thread(target=act, args=arguments, name=actor.__name__, daemon=True))
                threads[-1].start()
    over.wait(seconds)
    over.set()
    for thread in threads:
        thread.join(2 * PATIENCE)
        assert not thread.is_alive(), f"{thread.name} hangs"
    if faults:
        raise ExceptionGroup("the server did not hold up", faults)


def check_flat(server, warm, slack=SLACK, patience=PATIENCE):
    """What it holds, once it has let go of the last round's clients and versions."""
    deadline = time.monotonic() + patience
    while True:
        held = server.holdings()
        if all(held[what] <= warm[what] + slack[what] for what in slack):
            return held
        assert time.monotonic() < deadline, f"it grew from {warm} to {held}"
        time.sleep(0.1)


def check_cache(folder):
    """Check the cache's size, and return how many generations it has started."""
    size, numbers = 0, [0]
    for path in folder.glob("*.mdb*"):
        with suppress(FileNotFoundError):  # evicted meanwhile
            size += path.stat().st_size
        numbers.append(int(path.name.split("-")[2]))
    assert size <= CACHE_SIZE * 1.25, f"the cache holds {size:,} bytes"  # it may rotate while counted
    return max(numbers)


def soak(folder, rounds, seconds, seed, slack=SLACK, with_registry=True):
    """`SERVERS` share one cache folder. The first third of the rounds warms them. Returns their counts."""
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(started(folder / name, folder / "cache", *options))
            for name, options in SERVERS.items()
        }
        servers |= stack.enter_context(fleet.started(folder / "fleet", with_registry))
        warm = {name: dict.fromkeys(SLACK, 0) for name in servers}
        for number in range(rounds):
            play(servers.values(), seconds, [seed, number])
            check_cache(folder / "cache")
            for name, server in servers.items():
                if 3 * number < rounds:
                    held = server.holdings()
                    warm[name] = {what: max(held[what], warm[name][what]) for what in SLACK}
                else:
                    held = check_flat(server, warm[name], slack)
                print(f"round {number + 1} of {rounds}, {name}: {held}", flush=True)
    for name in SERVERS:
        checked = check_capture(folder / name / "capture", servers[name].versions)
        servers[name].count("captured requests checked", checked)
    generations = check_cache(folder / "cache")
    return {name: {**server.counts, "cache generations": generations} for name, server in servers.items()}
