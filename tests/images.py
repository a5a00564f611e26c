"""Photographs as files, small image models, and transformers' own answers."""

import io
from functools import cache

import numpy as np
from PIL import Image


@cache
def photo(number=0):
    from sklearn.datasets import load_sample_images

    return Image.fromarray(load_sample_images().images[number % 2])


def saved(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def jpegs(count, side=90):
    """Different crops, wide and tall."""
    corners = np.random.default_rng(0).integers(1, 80, size=(count, 4)).tolist()
    crops = [(4 * x, 2 * y, 4 * x + side + w, 2 * y + side + h) for x, y, w, h in corners]
    return np.array([saved(photo(n).crop(box)) for n, box in enumerate(crops)], object)


def classifier(folder, seed=0):
    import torch
    import transformers

    torch.manual_seed(seed)
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(["cat", "dog", "hen"])))
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 28}).save_pretrained(folder)
    return folder


def by_transformers(source, files, task="image-classification"):
    """The scores by class, or the pooled embeddings."""
    import transformers

    pipeline = transformers.pipeline(task, str(source).removeprefix("hf://"))
    images = [Image.open(io.BytesIO(file)) for file in files]
    if task != "image-classification":
        return np.array(pipeline(images, pool=True)).reshape(len(files), -1)
    answers = pipeline(images, top_k=10**6)
    names = [name for _, name in sorted(pipeline.model.config.id2label.items())]
    scores = [{each["label"]: each["score"] for each in answer} for answer in answers]
    return np.array([[row[name] if names.count(name) == 1 else np.nan for name in names] for row in scores])
