"""Embedding real sentences of mixed length, against ONNX Runtime in file order and sentence-transformers."""

import os
import random
import sys
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download

import rowcall
from bench import ROUNDS, verdict
from bench.cache import timed
from bench.workloads import minilm, session

FORTUNES = Path("/usr/share/games/fortunes")


def sentences(count=2000):
    if not FORTUNES.is_dir():
        sys.exit("the text benchmark needs English text: apt-get install fortunes")
    files = [path for path in sorted(FORTUNES.iterdir()) if path.is_file() and not path.suffix]
    texts = [" ".join(text.split()) for path in files for text in path.read_text("latin-1").split("\n%\n")]
    return random.Random(0).sample([text for text in texts if text], count)


def run():
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer

    texts, runtime = sentences(), session(minilm(), len(os.sched_getaffinity(0)))
    theirs = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    theirs.max_seq_length = 512  # as the files of the ONNX export say

    def in_file_order(texts):
        parts = []
        for start in range(0, len(texts), 32):
            batch = tokenizer.encode_batch(texts[start : start + 32])
            ids, mask = np.array([e.ids for e in batch]), np.array([e.attention_mask for e in batch])
            (states,) = runtime.run(
                None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            )
            parts.append((states * mask[..., None].astype(np.float32)).sum(1))
        vectors = np.concatenate(parts)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    print(f"\ntext: {len(texts):,} sentences through MiniLM", flush=True)
    with rowcall.Engine("hf://Xenova/all-MiniLM-L6-v2") as engine:
        routes = {
            "rowcall": lambda texts: engine.predict(texts)["embedding"],
            "ONNX Runtime in file order": in_file_order,
            "sentence-transformers": theirs.encode,
        }
        for route in routes.values():
            route(texts[:64])
        rounds = [{name: timed(route, texts) for name, route in routes.items()} for _ in range(ROUNDS)]
    gap = max(np.abs(r["rowcall"][1] - vectors).max() for r in rounds for _, vectors in r.values())
    assert gap < 1e-4, gap
    print(" ", ", ".join(f"{name} {median(r[name][0] for r in rounds):.1f} s" for name in routes))
    print(f"  the largest difference between their embeddings: {gap:.1e}")
    for name, target in zip(list(routes)[1:], (2.5, 1), strict=True):
        verdict(f"speed over {name}", median(r[name][0] / r["rowcall"][0] for r in rounds), target)
