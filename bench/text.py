"""Embedding real sentences of mixed length, against sentence-transformers."""

import random
import sys
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import rowcall
from bench import in_turn, verdict
from bench.cache import timed

FORTUNES = Path("/usr/share/games/fortunes")


def sentences(count=2000):
    if not FORTUNES.is_dir():
        sys.exit("the text benchmark needs English text: apt-get install fortunes")
    files = [path for path in sorted(FORTUNES.iterdir()) if path.is_file() and not path.suffix]
    texts = [" ".join(text.split()) for path in files for text in path.read_text("latin-1").split("\n%\n")]
    return random.Random(0).sample([text for text in texts if text], count)


def run():
    from sentence_transformers import SentenceTransformer

    texts, theirs = sentences(), SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    theirs.max_seq_length = 512  # as the files of the ONNX export say
    print(f"\ntext: {len(texts):,} sentences through MiniLM", flush=True)
    theirs.encode(texts[:64])
    batch = min((8, 16, 32, 64), key=lambda n: timed(partial(theirs.encode, batch_size=n), texts[:512])[0])
    with rowcall.Engine("hf://Xenova/all-MiniLM-L6-v2") as engine:
        engine.predict(texts[:64])
        routes = lambda texts: engine.predict(texts)["embedding"], partial(theirs.encode, batch_size=batch)
        rounds = in_turn(lambda route: timed(route, texts), routes)
    gap = max(np.abs(a[1] - b[1]).max() for a, b in rounds)
    assert gap < 1e-4, gap
    a, b = (median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
    print(f"  rowcall {a:.1f} s, sentence-transformers {b:.1f} s in batches of {batch}; gap {gap:.1e}")
    verdict("speed over sentence-transformers", (b[0] / a[0] for a, b in rounds), 1)
