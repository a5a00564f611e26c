"""ResNet-50 on a GPU: single rows through the engine, against a bare loop at its best batch size."""

import statistics
import threading
import time

import numpy as np

import rowcall
from bench import ROUNDS, verdict

ROWS = 16_384
IN_FLIGHT = 1024


def resnet():
    """The architecture of microsoft/resnet-50. Speed does not depend on the weights, so they are random."""
    import transformers

    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)).eval()


def bare(module, images, batch):
    """Rows a second, from arrays in the host's memory to arrays there."""
    import torch

    began = time.perf_counter()
    with torch.inference_mode():
        for start in range(0, ROWS, batch):
            rows = images[start % len(images) :][:batch]
            module(torch.from_numpy(rows).cuda()).logits.cpu().numpy()
    return ROWS / (time.perf_counter() - began)


def behind(engine, images):
    room, futures = threading.Semaphore(IN_FLIGHT), []
    began = time.perf_counter()
    for row in range(ROWS):
        room.acquire()
        futures.append(engine.submit(images[row % len(images)][None]))
        futures[-1].add_done_callback(lambda _: room.release())
    for future in futures:
        future.result()
    return ROWS / (time.perf_counter() - began)


def run():
    import torch  # only here, so that the other benchmarks run without it in memory

    if not torch.cuda.is_available():
        print("gpu: skipped, since PyTorch finds no GPU")
        return
    module = resnet().cuda()
    images = np.random.default_rng(0).standard_normal((1024, 3, 224, 224), dtype=np.float32)
    speeds = {batch: max(bare(module, images, batch) for _ in range(2)) for batch in (32, 64, 128, 256, 512)}
    best = max(speeds, key=speeds.get)
    with rowcall.Engine(module) as engine:
        behind(engine, images)
        rounds = [(behind(engine, images), bare(module, images, best)) for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
    print(f"gpu: {torch.cuda.get_device_name()}: engine {ours:,.0f} rows/s, batches of {best} {theirs:,.0f}")
    verdict("single rows against the bare loop", statistics.median(a / b for a, b in rounds), 0.8)
