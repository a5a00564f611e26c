"""The levels exact and fast: ResNet-50 against eager PyTorch, and served models against the default."""

import json
import os
import sys
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import numpy as np

import rowcall
from bench import WORK, in_turn, load, servers, verdict
from bench.cache import timed
from bench.text import sentences
from bench.workloads import WORKLOADS

RESNET = "microsoft/resnet-50"
IMAGES, BATCH = 32, 8
SECONDS = 3
# Crops of two photographs, and a network with random weights, have more near ties than real data has.
MIN_AGREEMENT = 0.97
LOOSENED = f"  min_agreement is loosened to {MIN_AGREEMENT}"


def run():
    os.environ["ROWCALL_OPTIMIZE_DIR"] = str(WORK / "optimize")
    # Without rows, the report tells what this machine can run, and builds nothing.
    first = rowcall.optimize(WORKLOADS["tiny"].model()).candidates[0]
    lacking = None if "real rows" in first.reason else first.reason
    resnet(lacking)
    for name, served in (("sentences", served_sentences), ("mlp", served_mlp)):
        print(f"\n{name}, served with fast" + f": skipped, since {lacking}" * bool(lacking), flush=True)
        if not lacking:
            served()


def crops(count):
    from sklearn.datasets import load_sample_images

    photos, random = load_sample_images().images, np.random.default_rng(0)
    corners = random.integers((200, 400), size=(count, 2))
    pixels = np.stack([photos[n % 2][y : y + 224, x : x + 224] for n, (y, x) in enumerate(corners)])
    scaled = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def resnet(lacking):
    import torch
    import transformers

    module, images = transformers.ResNetForImageClassification.from_pretrained(RESNET).eval(), crops(IMAGES)

    def in_batches(batch, images):
        with torch.inference_mode():
            return np.concatenate([module(part).logits for part in torch.from_numpy(images).split(batch)])

    in_batches(BATCH, images[:BATCH])
    batch = min((1, 2, 4, 8, 16), key=lambda batch: timed(in_batches, batch, images[:16])[0])
    eager = partial(in_batches, batch)
    print(f"\nResNet-50: {IMAGES} images, against eager PyTorch at its best batch size, {batch}", flush=True)
    for level, target, rows, bounds in (
        ("exact", 1.8, BATCH, {}),
        ("fast", 3.3, 220, {"min_agreement": MIN_AGREEMENT}),
    ):
        if level == "fast":
            print(f"  fast: skipped, since {lacking}" if lacking else LOOSENED)
            if lacking:
                return
        model = rowcall.load(f"hf://{RESNET}", optimize=level, example=crops(rows), **bounds)
        for trial in model.traits.optimization.trials:
            print(f"  {trial}")
        with rowcall.Engine(model) as engine:
            routes = [lambda images, engine=engine: engine.predict(images)["logits"], eager]
            routes[0](images)
            rounds = in_turn(lambda route: timed(route, images), routes)
        model.close()
        gap = max(np.abs(ours[1] - theirs[1]).max() for ours, theirs in rounds)
        assert level == "fast" or gap < 1e-3, gap
        ours, theirs = (IMAGES / median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
        print(f"  {level} {ours:.1f} images a second, eager {theirs:.1f}; logits differ by up to {gap:.1e}")
        verdict(f"{level} over eager", (theirs[0] / ours[0] for ours, theirs in rounds), target)


@dataclass
class Embeddings:
    port: int = 0
    path: str = "/v1/embeddings"
    pid: int = 0

    def body(self, text):
        return json.dumps({"model": "model", "input": text})

    def ask(self, text):
        url, headers = f"http://127.0.0.1:{self.port}{self.path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, self.body(text).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
            return np.array(json.load(reply)["data"][0]["embedding"])


def served_sentences():
    model, texts = "hf://Xenova/all-MiniLM-L6-v2", sentences()

    def start(server, seconds):
        return load.start_varied(server, list(map(server.body, texts)), 32, seconds)

    against_default(model, rowcall.optimize(model), [], Embeddings(), texts[:9], start)


def served_mlp():
    workload, random = WORKLOADS["mlp"], np.random.default_rng(0)
    model, rows = workload.model(), [workload.rows(random, 1) for _ in range(9)]
    print(LOOSENED)
    report = rowcall.optimize(model, workload.rows(random, 1000), min_agreement=MIN_AGREEMENT)

    def start(server, seconds):
        return load.start(server, rows, workload.connections, seconds)

    bounds = ["--min-agreement", MIN_AGREEMENT]
    against_default(model, report, bounds, servers.Server(0, 0, "binary"), rows, start)


def against_default(model, report, bounds, client, rows, start):
    """The server finds the result that the report has stored."""
    for trial in report.candidates:
        print(f"  {trial}")
    report.model.close()
    with ExitStack() as stack:
        pair = []
        for options in (["--optimize", "fast", *bounds], []):
            server = replace(client, port=servers.free_port())
            command = [sys.executable, "-m", "rowcall", "serve", f"model={model}", "--port", server.port]
            pair.append(stack.enter_context(servers._running([*command, *options], {}, server, rows[0])))
            load.result(start(server, 1))
        for fast, default in ([server.ask(row) for server in pair] for row in rows):
            assert fast @ default / np.linalg.norm(fast) / np.linalg.norm(default) > 0.999
        rounds = in_turn(lambda server: load.result(start(server, SECONDS))["rate"], pair)
    print("  fast {:,.0f} a second, the default {:,.0f}".format(*map(median, zip(*rounds, strict=True))))
    verdict("rate over the default", (fast / default for fast, default in rounds), 1.6)
