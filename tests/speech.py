"""Sound files, and a speech model with random weights."""

import io
import json

import numpy as np
import soundfile


def encoded(samples, rate=16_000, format="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=format, **options)
    return file.getvalue()


def noise(seed, seconds=0.5):
    """Samples that 16 bits hold exactly."""
    return (np.random.default_rng(seed).integers(-9999, 9999, int(seconds * 16_000)) / 2**15).astype("f4")


def tiny_recogniser(folder):
    """Saves one, without a weight that only training reads. Returns transformers' own pipeline for it."""
    import safetensors.torch
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    layers = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (20, 16)}
    config = transformers.Wav2Vec2Config(vocab_size=8, initializer_range=1.0, **sizes, **layers)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(
        json.dumps({c: n for n, c in enumerate(["<pad>", "<unk>", *"|ABCDE"])})
    )
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["wav2vec2.masked_spec_embed"]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")
