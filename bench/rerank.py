"""Reranking passages of mixed length: against `CrossEncoder.predict`, and served against Infinity."""

import json
import os
import random
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np

import rowcall
from bench import WORK, in_turn, infinity, servers, verdict
from bench.cache import timed
from bench.text import sentences

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What do people say about computers and the programmers who use them?"
CLIENTS, REQUESTS, PASSAGES = 16, 32, 8  # when served; the last is for each request


def passages(count):
    """One to five short texts each, which is about 10 to 500 tokens."""
    texts, sizes = iter(sentences(5 * count)), random.Random(0).choices(range(1, 6), k=count)
    return [" ".join(next(texts) for _ in range(size)) for size in sizes]


def run():
    from sentence_transformers import CrossEncoder

    os.environ["ROWCALL_OPTIMIZE_DIR"] = str(WORK / "optimize")
    documents, reference = passages(100), CrossEncoder(MODEL, device="cpu")
    print(f"\nrerank: {len(documents)} passages of mixed length, against CrossEncoder.predict", flush=True)

    def theirs(documents, batch):
        return reference.predict([(QUERY, document) for document in documents], batch_size=batch)

    theirs(documents[:8], 8)
    batch = min((1, 2, 4, 8, 16, 32), key=lambda batch: timed(partial(theirs, batch=batch), documents)[0])
    for level, target in (("auto", 1), ("exact", 1), ("fast", 2)):
        model = rowcall.load(f"hf://{MODEL}", optimize=level)
        for trial in model.traits.optimization.trials if model.traits.optimization else ():
            print(f"  {trial}")
        with rowcall.Engine(model) as engine:

            def ours(documents, engine=engine):
                return engine.predict({"query": [QUERY] * len(documents), "document": documents})["score"]

            ours(documents)
            rounds = in_turn(lambda route: timed(route, documents), (ours, partial(theirs, batch=batch)))
        model.close()
        gap = max(np.abs(a[1] - b[1]).max() for a, b in rounds)
        assert gap < (0.3 if model.traits.low_precision else 1e-3), gap
        a, b = (median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
        print(f"  {level} {a:.2f} s, CrossEncoder {b:.2f} s in batches of {batch}; they differ by {gap:.1e}")
        if level == "fast" and not model.traits.low_precision:
            print("  no 16-bit form was kept on this machine, so fast runs what exact does")
        verdict(f"{level} over CrossEncoder", (b[0] / a[0] for a, b in rounds), target)


@dataclass
class Reranks:
    port: int
    pid: int = 0

    def ask(self, documents):
        """Each document's score, in the documents' order."""
        body = json.dumps({"model": "model", "query": QUERY, "documents": documents}).encode()
        url, headers = f"http://127.0.0.1:{self.port}/rerank", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            results = json.load(reply)["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]

    def ask_all(self, requests):
        with ThreadPoolExecutor(CLIENTS) as clients:
            return np.array(list(clients.map(self.ask, requests)))


def run_served():
    """Infinity runs it in PyTorch: its ONNX engine leaves out the token types, which changes the scores."""
    documents, folder = passages(REQUESTS * PASSAGES), infinity.copy_of(MODEL, "model.safetensors")
    requests = [documents[n::REQUESTS] for n in range(REQUESTS)]
    print(f"\nrerank, served: {PASSAGES} passages a request, {CLIENTS} clients", flush=True)
    ours, peers = Reranks(servers.free_port()), {batch: Reranks(servers.free_port()) for batch in (4, 16)}
    command = [sys.executable, "-m", "rowcall", "serve", f"model=hf://{MODEL}", "--port", ours.port]
    with ExitStack() as stack:
        stack.enter_context(servers._running(command, {}, ours, requests[0]))
        for batch, peer in peers.items():
            stack.enter_context(infinity.running(folder, "torch", batch, peer, requests[0]))
        ours.ask_all(requests[:CLIENTS])
        batch = min(peers, key=lambda batch: timed(peers[batch].ask_all, requests[:CLIENTS])[0])
        rounds = in_turn(lambda server: timed(server.ask_all, requests), (ours, peers[batch]))
    for a, b in rounds:
        np.testing.assert_allclose(a[1], b[1], rtol=1e-2)
    a, b = (len(documents) / median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
    print(f"  rowcall {a:.1f} passages a second, Infinity {b:.1f} in batches of {batch}")
    verdict("rate over Infinity's", (b[0] / a[0] for a, b in rounds), 1)
