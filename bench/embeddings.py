"""MiniLM on real sentences: served against Infinity, and in a process against fastembed."""

import json
import os
import subprocess
import sys
import time
from statistics import median

import numpy as np

import rowcall
from bench import WORK, in_turn, infinity, load, servers, verdict
from bench.cache import timed
from bench.optimize import Embeddings
from bench.text import sentences

MODEL = "Xenova/all-MiniLM-L6-v2"
CLIENTS, SECONDS = 32, 8


def peers_folder():
    folder = infinity.copy_of(MODEL, "onnx/model.onnx")
    # As it comes, the file pads every text to 128 tokens, and fastembed would obey it.
    tokenizer = json.loads((path := folder / "tokenizer.json").read_text())
    path.write_text(json.dumps(tokenizer | {"padding": None, "truncation": None}))
    return folder


def run_served():
    texts = sentences()
    print(f"\nsentences: MiniLM, one text a request, {CLIENTS} clients", flush=True)
    ours, theirs = Embeddings(servers.free_port()), Embeddings(servers.free_port(), "/embeddings")
    command = [sys.executable, "-m", "rowcall", "serve", f"model=hf://{MODEL}", "--port", ours.port]

    def rate(server, seconds=SECONDS):
        figures = load.result(load.start_varied(server, list(map(server.body, texts)), CLIENTS, seconds))
        time.sleep(1)  # it finishes what its clients left behind
        return figures["rate"]

    def tried(batch):
        with infinity.running(peers_folder(), "optimum", batch, theirs, texts[0]):
            rate(theirs, 2)
            return rate(theirs, 5)

    print(f"  Infinity is best with batches of {(batch := max((2, 8, 32), key=tried))}", flush=True)
    with (
        servers._running(command, {}, ours, texts[0]),
        infinity.running(peers_folder(), "optimum", batch, theirs, texts[0]),
    ):
        for server in (ours, theirs):  # Infinity pools in another way, so only their shapes are compared
            rate(server, 3)
            assert server.ask(texts[1]).shape == (384,)
        rounds = in_turn(rate, (ours, theirs))
    print("  rowcall {:,.0f} a second, Infinity {:,.0f}".format(*map(median, zip(*rounds, strict=True))))
    verdict("rate over Infinity's", (a / b for a, b in rounds), 1)


def run_fastembed():
    texts, folder = sentences(600), peers_folder()
    python = servers._environment("fastembed", ["fastembed==0.10.*"]) / "bin/python"
    source, target = WORK / "fastembed.json", WORK / "fastembed.npy"
    print(f"\nfastembed: {len(texts):,} sentences through MiniLM", flush=True)

    def theirs(texts, batch):
        source.write_text(json.dumps(texts))
        command = [python, servers.PEERS / "fastembed_texts.py", folder, source, target, str(batch)]
        return float(subprocess.check_output(command, env=os.environ | infinity.OFFLINE)), np.load(target)

    batch = min((1, 4, 32), key=lambda batch: theirs(texts[:128], batch)[0])
    with rowcall.Engine(f"hf://{MODEL}") as engine:
        engine.predict(texts[:64])
        routes = [
            lambda: timed(lambda rows: engine.predict(rows)["embedding"], texts),
            lambda: theirs(texts, batch),
        ]
        rounds = in_turn(lambda route: route(), routes)
    gap = max(np.abs(a[1] - b[1]).max() for a, b in rounds)
    assert gap < 1e-4, gap
    ours, peer = (median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
    print(f"  rowcall {ours:.1f} s, fastembed {peer:.1f} s in batches of {batch}; they differ by {gap:.1e}")
    verdict("speed over fastembed", (b[0] / a[0] for a, b in rounds), 1)
