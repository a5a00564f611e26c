"""ResNet-50 over 2-megapixel JPEGs: a folder against transformers' pipeline, its memory, and served."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from statistics import median

import numpy as np

import rowcall
from bench import WORK, in_turn, servers, verdict
from bench.cache import timed
from bench.optimize import LOOSENED, MIN_AGREEMENT, RESNET

MODEL = f"hf://{RESNET}"
FILES, CHECKED, CLIENTS = 64, 200, 16
# The peak of loading is forgotten first, since it would hide that of the job.
MEMORY = """
import sys, rowcall
from bench.peers.file_routes import peak_memory
model = rowcall.load(sys.argv[1], optimize="exact")
open("/proc/self/clear_refs", "w").write("5")
print(rowcall.predict(model, sys.argv[2], to=sys.argv[3], top_k=1).rows, peak_memory())
"""


def photos(count):
    """A folder of crops of two photographs, enlarged, with the grain that makes a camera's files large."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    os.environ["ROWCALL_OPTIMIZE_DIR"] = str(WORK / "optimize")
    folder, draft = WORK / f"photos-{count}", WORK / "photos-draft"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        sources, random = load_sample_images().images, np.random.default_rng(0)
        grain = random.normal(0, 4, (1224, 1632, 1)).astype(np.int16)
        for number in range(min(count, CHECKED)):
            x, y = random.integers((200, 97)).tolist()
            crop = Image.fromarray(sources[number % 2]).resize((1632, 1224), box=(x, y, x + 440, y + 330))
            pixels = (np.asarray(crop) + grain).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(draft / f"{number:04}.jpg", quality=90)
        for number in range(CHECKED, count):
            shutil.copy(draft / f"{number % CHECKED:04}.jpg", draft / f"{number:04}.jpg")
        draft.rename(folder)
    return folder


def best_pipeline(paths):
    """A function from paths to the best class's scores, at the batch size that is fastest here."""
    import transformers

    pipeline = transformers.pipeline("image-classification", RESNET)

    def classify(batch, paths):
        return np.array(
            [best["score"] for (best,) in pipeline([*map(str, paths)], batch_size=batch, top_k=1)]
        )

    classify(1, paths[:2])
    batch = min((1, 4, 8, 16), key=lambda batch: timed(partial(classify, batch), paths[:16])[0])
    print(f"  the pipeline is fastest in batches of {batch}", flush=True)
    return partial(classify, batch)


def compare(name, ours, theirs, paths, target, tolerance):
    rounds = in_turn(lambda route: timed(route, paths), (ours, theirs))
    gap = max(np.abs(a[1] - b[1]).max() for a, b in rounds)
    assert gap < tolerance, gap
    a, b = (len(paths) / median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
    print(f"  {name}: {a:.1f} images a second, the pipeline {b:.1f}; scores differ by up to {gap:.1e}")
    verdict(f"{name} over the pipeline", (b[0] / a[0] for a, b in rounds), target)


def run():
    folder = photos(FILES)
    paths = sorted(folder.iterdir())
    print(f"\nimages: ResNet-50 over a folder of {FILES} JPEGs of 2 megapixels", flush=True)
    pipeline, original = best_pipeline(paths), rowcall.load(MODEL)
    checked = [path.read_bytes() for path in sorted(photos(CHECKED).iterdir())]
    print(LOOSENED)
    for level, target, options in (
        ("auto", 1.25, {}),
        ("exact", 2, {}),
        ("fast", 3, {"example": checked, "min_agreement": MIN_AGREEMENT}),
    ):
        model = rowcall.load(original, optimize=level, **options)

        def classify(_, model=model):
            return np.ravel(rowcall.predict(model, folder, top_k=1)["top_score"].to_pylist())

        compare(level, classify, pipeline, paths, target, 0.1 if level == "fast" else 1e-4)


def run_memory():
    print("\nimages: peak memory at the level exact", flush=True)
    peaks = []
    for count in (FILES, 10 * FILES):
        command = [sys.executable, "-c", MEMORY, MODEL, photos(count), WORK / "photos.parquet"]
        rows, peak = subprocess.check_output(command, cwd=WORK.parent).split()
        assert int(rows) == count
        peaks.append(float(peak))
        print(f"  {count} files: {peaks[-1]:.0f} MiB", flush=True)
    verdict("memory at ten times the files", peaks[1] / peaks[0], 1.2, at_most=True)


@dataclass
class Uploads:
    port: int
    pid: int = 0

    def ask(self, path):
        client = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            client.request("POST", "/models/model/predict?top_k=1", path.read_bytes())
            reply = client.getresponse()
            if reply.status != 200:
                raise ConnectionError(reply.read())
            return json.load(reply)["top_score"][0]
        finally:
            client.close()

    def ask_all(self, paths):
        with ThreadPoolExecutor(CLIENTS) as clients:
            return np.array(list(clients.map(self.ask, paths)))


def run_served():
    """Infinity 0.0.78 takes images only for models of text and images, such as CLIP, so it is no peer here.

    The pipeline runs with no server around it, which is the most that one built on it could give.
    """
    paths, client = sorted(photos(FILES).iterdir()), Uploads(servers.free_port())
    print(f"\nimages, served: {CLIENTS} clients. Infinity does not run ResNet-50", flush=True)
    command = [sys.executable, "-m", "rowcall", "serve", f"model={MODEL}", "--port", client.port]
    with servers._running(command, {}, client, paths[0]):
        client.ask_all(paths[:CLIENTS])
        compare("served", client.ask_all, best_pipeline(paths), paths, 1, 1e-4)
