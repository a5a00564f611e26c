"""transformers' pipelines as models, held against transformers itself."""

import base64
import io
import os
import pickle
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr

import rowcall
from rowcall import InvalidInput
from rowcall.backends.audio_file import decode_audio
from tests.images import saved
from tests.programs import need
from tests.serving import Running, post
from tests.speech import encoded, noise, tiny_recogniser


def tone(rate, seconds=1):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


@pytest.mark.parametrize(
    ("rate", "format", "subtype"),
    [
        (8000, "WAV", "PCM_U8"),
        (16_000, "WAV", "FLOAT"),
        (96_000, "WAV", "PCM_24"),
        (22_050, "FLAC", None),
        (44_100, "MP3", None),
        (48_000, "OGG", None),
    ],
)
def test_any_rate_and_two_channels_give_the_same_sound(rate, format, subtype):
    file = encoded(np.stack([2 * tone(rate), 0 * tone(rate)], 1), rate, format, subtype=subtype)
    for data in (file, base64.b64encode(file)):
        samples = decode_audio(data, 16_000)
        assert (samples.dtype, samples.shape) == (np.float32, (16_000,))
        np.testing.assert_allclose(samples[500:-500], tone(16_000)[500:-500], atol=0.03)


def flac_that_claims(frames, rate=16_000):
    data = bytearray(encoded(noise(0), rate, "FLAC"))
    data[22:26] = frames.to_bytes(4, "big")
    return bytes(data)


MP3 = encoded(np.append(noise(0, 0.2), tone(16_000, 3) / 100), format="MP3", bitrate_mode="VARIABLE")
TAG = b"TAG".ljust(128, b"\0")


def test_a_tag_after_an_mp3_is_no_more_sound():
    for tag in (TAG, b"APETAGEX" + np.random.default_rng(0).bytes(9999)):
        assert len(decode_audio(MP3 + tag, 16_000)) == 51_200


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "an empty file"),
        (b"\xff\xd8\xff\xe0 a picture", "expected a WAV"),
        (b"http://127.0.0.1/a.wav", "no URL or path"),
        (encoded(noise(0), format="FLAC")[:5000], "expected a WAV"),
        (encoded(noise(0, 0.01)), "at least 0.1 seconds"),
        (encoded(noise(0) * np.nan, subtype="FLOAT"), "NaN"),
        (encoded(noise(0), 1), "at most 1,200 seconds"),
        (flac_that_claims(2**32 - 1), "at most 1,200 seconds"),
        (flac_that_claims(2**28, 384_000), "samples in all channels"),
        (flac_that_claims(0), "states its length"),
        (encoded(noise(0), format="FLAC") * 2, "joined files"),
        (encoded(noise(0), format="WAV") * 2, "joined files|RIFF"),
        (MP3 + MP3, "more than the 3.2 seconds"),
        (MP3 + TAG + MP3, "more than the 3.2 seconds"),
        (MP3[MP3.index(MP3[:2], 100) :], "got more than the"),  # without the frame that states its length
        (encoded(noise(0), format="OGG") + encoded(noise(1), format="OGG"), "states its length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_is_refused(data, message):
    with pytest.raises(InvalidInput, match=message):
        decode_audio(data, 16_000)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    reference = tiny_recogniser(folder := tmp_path_factory.mktemp("speech"))
    sounds = [noise(seed, 0.3 + seed / 10) for seed in range(4)]
    texts = [reference(sound)["text"] for sound in sounds]
    assert len(set(texts)) == 4
    return SimpleNamespace(folder=folder, files=list(map(encoded, sounds)), texts=texts, reference=reference)


def test_speech_in_the_engine_and_the_cache(tiny, tmp_path):
    for hits in (0, 4):
        with rowcall.Engine(tiny.folder, cache=tmp_path) as engine:
            bad, *good = (engine.submit([file]) for file in [b"\0", *tiny.files])
            assert [future.result()["text"][0] for future in good] == tiny.texts
            assert isinstance(bad.exception(), InvalidInput)
            assert engine.stats().cache_hits == hits


def test_long_speech_is_heard_to_its_end(tiny):
    sound = noise(0, 45)
    text = rowcall.load(tiny.folder).run({"audio": [encoded(sound)]})["text"][0]
    assert text == tiny.reference(sound, chunk_length_s=30)["text"]


def test_a_pickled_model_needs_no_folder_and_its_fingerprint_covers_the_vocabulary(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "m")
    (folder / "vocab.json").write_text((folder / "vocab.json").read_text().replace("A", "Z"))
    model = rowcall.load(folder)
    shutil.rmtree(folder)
    copy = pickle.loads(pickle.dumps(model))
    assert copy.run({"audio": tiny.files})["text"].tolist() == [t.replace("A", "Z") for t in tiny.texts]
    assert copy.fingerprint == model.fingerprint != rowcall.load(tiny.folder).fingerprint


def test_speech_in_the_server_and_a_file_job(tiny, tmp_path):
    server = Running(tiny.folder)
    try:
        record = {"audio": base64.b64encode(tiny.files[0]).decode()}
        for body in (record, tiny.files[0]):
            assert server.connect().ask(post(body, path="/models/m/predict")).json == {"text": tiny.texts[0]}
    finally:
        server.stop()
    for number, file in enumerate(tiny.files):
        (tmp_path / f"{number}.wav").write_bytes(file)
    assert rowcall.predict(tiny.folder, tmp_path)["text"].to_pylist() == tiny.texts


heavy = pytest.mark.skipif(not os.environ.get("ROWCALL_TEST_ALL"), reason="set ROWCALL_TEST_ALL")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "silence"),
    [
        ("openai/whisper-tiny", 0),
        pytest.param("openai/whisper-tiny", 30, marks=heavy),
        pytest.param("facebook/wav2vec2-base-960h", 0, marks=heavy),
    ],
)
def test_real_speech(repository, silence):
    import transformers

    words = [need("espeak-ng"), "-s", "130", "--stdout", "The quick brown fox."]
    spoken, rate = soundfile.read(io.BytesIO(subprocess.check_output(words)), dtype="float32")
    spoken = np.concatenate([np.zeros(silence * rate, "f4"), spoken])
    with rowcall.Engine(f"hf://{repository}") as engine:
        (text,) = engine.predict([encoded(spoken, rate, subtype="FLOAT")])["text"]
    reference = transformers.pipeline("automatic-speech-recognition", repository, device="cpu")
    options = {"return_timestamps": True} if silence else {}
    assert text == reference(soxr.resample(spoken, rate, 16_000), **options)["text"]
    assert "the quick" in text.lower()


def portrait():
    from matplotlib import cbook

    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return file.read()


@pytest.mark.slow
def test_real_detection_without_timm(tmp_path):
    """The values are those of transformers' pipeline with timm's own ResNet."""
    (tmp_path / "portrait.jpg").write_bytes(portrait())
    rowcall.predict("hf://facebook/detr-resnet-50", tmp_path, to=tmp_path / "out.parquet")
    (objects,) = pq.read_table(tmp_path / "out.parquet")["objects"].to_pylist()
    assert [(each["label"], each["score"], list(each["box"].values())) for each in objects] == [
        ("person", pytest.approx(0.999203, abs=1e-4), pytest.approx([0, 41, 511, 598], abs=1)),
        ("tie", pytest.approx(0.911182, abs=1e-4), pytest.approx([225, 445, 286, 531], abs=1)),
    ]


def test_a_detector_keeps_its_tensors_and_gains_images(tmp_path):
    import torch
    import transformers
    from PIL import Image

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.YolosConfig(
        image_size=[32, 32], num_detection_tokens=9, num_labels=3, initializer_range=1.0, **sizes
    )
    transformers.YolosForObjectDetection(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "YolosImageProcessor", "size": {"shortest_edge": 32, "longest_edge": 64}}'
    )
    reference = transformers.pipeline("object-detection", str(tmp_path), device="cpu")
    expected = reference(Image.open(io.BytesIO(portrait())))
    model = pickle.loads(pickle.dumps(rowcall.load(tmp_path)))
    with rowcall.Engine(model) as engine:
        assert engine.predict({"pixel_values": np.ones((2, 3, 32, 32))})["logits"].shape == (2, 9, 4)
        assert engine.predict({"image": [portrait()] * 2})["objects"].tolist() == [expected] * 2 != [[], []]
        with pytest.raises(InvalidInput, match="after resizing"):
            engine.predict({"image": [saved(Image.new("RGB", (9000, 1)), "PNG")]})


def test_a_codec_that_cannot_seek_is_read():
    file = encoded(tone(8000), 8000, "WAV", subtype="GSM610")
    assert len(decode_audio(file, 8000)) >= len(tone(8000))
