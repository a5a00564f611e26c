"""Image files in, held against transformers."""

import base64
import io
import json
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import requests
import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

import rowcall
from rowcall import InvalidInput
from rowcall.backends.image_file import decode_image
from rowcall.backends.images.preparation import Steps
from rowcall.backends.images.processor_config import DEFAULTS, PROCESSORS, read_preparation
from rowcall.models.description import describe
from rowcall.server.ui.sample_request import curl_line
from tests import graphs, images
from tests.images import by_transformers, jpegs, photo, saved
from tests.programs import need
from tests.serving import Running

FILES = jpegs(4)
everything = pytest.mark.skipif(not os.environ.get("ROWCALL_TEST_ALL"), reason="needs ROWCALL_TEST_ALL")


def predict(model, inputs):
    with rowcall.Engine(model) as engine:
        return engine.predict(inputs)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return images.classifier(tmp_path_factory.mktemp("classifier"))


def turned(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(photo().resize((50, 30)), kind, exif=exif)


def test_files_as_cameras_and_editors_save_them_give_transformers_pixels():
    small = photo().resize((50, 30))
    clear = small.convert("RGBA")
    clear.putalpha(small.convert("L"))
    files = [turned(n, kind) for n in range(10) for kind in ("JPEG", "PNG", "WEBP")]
    files += [saved(small.convert(mode)) for mode in ("L", "CMYK")]
    files += [saved(small.convert(mode), "PNG") for mode in ("1", "L", "LA", "P")]
    files += [saved(clear, "PNG"), saved(clear, "WEBP"), saved(small, progressive=True)]
    files += [saved(small.convert("P"), "PNG", transparency=3), *(saved(small, k) for k in ("GIF", "BMP"))]
    files += [saved(small, "MPO", save_all=True, append_images=[small.rotate(90)]), turned(6, "TIFF")]
    for file in files:
        np.testing.assert_array_equal(decode_image(file), load_image(Image.open(io.BytesIO(file))))
    assert decode_image(turned(6, "JPEG")).size == (30, 50)
    assert decode_image(saved(small, exif=b"Exif\0\0 damaged")).size == (50, 30)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_grey_of_16_bits_is_scaled_where_pillow_would_make_it_white(kind):
    grey = photo().convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    np.testing.assert_array_equal(decode_image(saved(deep, kind)), grey.convert("RGB"))


def claiming(width, height):
    """A small PNG file whose header says otherwise."""
    file = saved(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_file_fails_alone_and_says_why(folder):
    bad = {
        "damaged file": FILES[0][:900],
        "an empty file": b"",
        "bytes that start with b'%!PS": saved(photo(), "EPS"),
        "no URL or path": b"https://example.com/cat.jpg",
        "got '/photos/cat.jpg'": b"/photos/cat.jpg",
        "80 megapixels, got 10,000 x 10,000": claiming(10_000, 10_000),
        "80 megapixels, got more": claiming(10**5, 10**5),
        "pixels after resizing": saved(Image.new("L", (60_000, 1)), "PNG"),
        "without compression": (bmp := saved(Image.new("L", (9, 9)), "BMP"))[:30] + b"\1" + bmp[31:],
        "no fixed range": saved(Image.new("F", (9, 9)), "TIFF"),
    }
    with rowcall.Engine(folder, workers=1, max_wait=0.01, max_batch=64) as engine:
        expected = engine.predict(FILES[:1])["scores"]
        pairs = [(engine.submit([file]), engine.submit(FILES[:1])) for file in bad.values()]
        for message, (refused, good) in zip(bad, pairs, strict=True):
            assert isinstance(refused.exception(), InvalidInput) and message in str(refused.exception())
            np.testing.assert_array_equal(good.result()["scores"], expected)
        assert engine.predict({"image": []})["scores"].shape == (0, 3)


@pytest.mark.parametrize("name", [*DEFAULTS, "Levit"])
def test_each_processor_gives_transformers_pixels(name):
    variants = [{}, {"size": 41, "crop_size": 64, "resample": 0}, {"size": {"shortest_edge": 50}}]
    variants += [{"size": 400, "do_normalize": False}, {"size": 33, "do_rescale": False, "image_std": 2.0}]
    for settings in variants:
        ours = read_preparation(settings | {"image_processor_type": f"{name}ImageProcessorFast"}, "")
        assert isinstance(ours, Steps) == (name in DEFAULTS)
        theirs = getattr(transformers, f"{name}ImageProcessorPil").from_dict(dict(settings))
        for image in (photo().resize((101, 77)), photo().resize((60, 131))):
            np.testing.assert_allclose(ours(image), theirs(image)["pixel_values"][0], atol=1e-6)


def test_a_large_image_gets_the_processors_own_pixels():
    ours, theirs = Steps(size=256, crop=(224, 200), scale=1), transformers.BitImageProcessorPil
    for image in (photo().resize((1601, 1067)), photo(1).resize((900, 1300))):
        options = {"resample": 2, "do_rescale": False, "do_normalize": False}
        gaps = np.abs(ours(image) - theirs(size=256, crop_size=(224, 200), **options)(image).pixel_values[0])
        assert gaps.max() == 0


def test_a_file_that_names_no_processor_gets_that_of_its_model_type():
    for kind, name in PROCESSORS.items():
        assert IMAGE_PROCESSOR_MAPPING_NAMES[kind]["pil"] == f"{name}ImageProcessorPil"


def test_an_encoder_takes_its_processors_size_and_keeps_its_tensor_signature(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 7}
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=70, **sizes)).save_pretrained(tmp_path)
    before, fingerprints = rowcall.load(tmp_path), set()
    for side in (21, 28):
        transformers.BitImageProcessorPil(size=32, crop_size=side).save_pretrained(tmp_path)
        model = rowcall.load(tmp_path)
        assert (model.signature, model.fingerprint) == (before.signature, before.fingerprint)
        fingerprints.add(model.methods["raw"].fingerprint)
    assert len(fingerprints) == 2
    expected = by_transformers(tmp_path, FILES, "image-feature-extraction")
    np.testing.assert_allclose(predict(model, FILES)["embedding"], expected, atol=1e-5)


def test_settings_inside_a_processors_file_come_before_the_older_file(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 7}
    transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=28, **sizes)).save_pretrained(
        tmp_path
    )
    images = transformers.CLIPImageProcessorPil(size=40, crop_size=28)
    transformers.CLIPProcessor(images, transformers.CLIPTokenizer()).save_pretrained(tmp_path)
    expected = by_transformers(tmp_path, FILES, "image-feature-extraction")
    np.testing.assert_allclose(predict(tmp_path, FILES)["embedding"], expected, atol=1e-5)
    transformers.CLIPImageProcessorPil(size=28, crop_size=28).save_pretrained(tmp_path)
    np.testing.assert_allclose(predict(tmp_path, FILES)["embedding"], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "microsoft/resnet-50",
        pytest.param("google/vit-base-patch16-224", marks=everything),
        pytest.param("facebook/dinov2-small", marks=everything),
    ],
)
def test_a_model_from_the_hub(name):
    files = [saved(photo(0)), saved(photo(1), "WEBP")]
    outputs = predict(f"hf://{name}", {"image": files})
    if "embedding" in outputs:
        expected = by_transformers(name, files, "image-feature-extraction")
        np.testing.assert_allclose(outputs["embedding"], expected, atol=1e-4)
        return
    expected = by_transformers(name, files)
    named_once = ~np.isnan(expected)
    np.testing.assert_allclose(outputs["scores"][named_once], expected[named_once], atol=1e-5)
    names = transformers.AutoConfig.from_pretrained(name).id2label
    assert list(outputs["label"]) == [names[best] for best in np.nanargmax(expected, axis=1)]


def test_folders_are_named_as_people_name_imagenets_classes(folder, tmp_path):
    model = rowcall.load(folder)
    best = predict(model, FILES[:1])["scores"].argmax()
    classes = np.roll(["tabby, tabby cat", "tiger cat", "Cardigan, corgi, tiger cat"], best).tolist()
    for number, name in enumerate(["tabby", "Tabby_Cat", "tabby,_tabby-cat", "corgi"]):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{number}.jpg").write_bytes(FILES[0])
    assert rowcall.evaluate(model, tmp_path, label="folder", classes=classes)["accuracy"] == 0.75
    for old, new in [("corgi", "tiger_cat"), ("tiger_cat", "cat")]:
        (tmp_path / old).rename(tmp_path / new)
        with pytest.raises(rowcall.RowcallError, match=f"got '{new}'; it may mean .*'tiger cat'"):
            rowcall.evaluate(model, tmp_path, label="folder", classes=classes)


def echo(dtype, shape):
    signature = rowcall.Signature(*([rowcall.TensorSpec(n, dtype, shape)] for n in ("image", "pixels")))
    return rowcall.load(lambda image: image, signature=signature, independence="independent")


def test_options_give_a_plain_model_the_same_steps(tmp_path):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    processor = transformers.BitImageProcessorPil(
        size=32, crop_size=28, resample=2, image_mean=mean, image_std=std
    )
    pixels = processor([Image.open(io.BytesIO(file)) for file in FILES], return_tensors="pt")["pixel_values"]
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 9), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    graph = graphs.save(tmp_path, "g (float[N,3,28,28] x) => (float[N,3,28,28] y) { y = Neg(x) }")
    for source, expected in ((module, module(pixels).detach()), (graph, -pixels)):
        options = {"image_size": 32, "image_crop": "28x28", "image_mean": mean, "image_std": std}
        (answer,) = predict(rowcall.load(source, **options, example=FILES), FILES).values()
        np.testing.assert_allclose(answer, expected, atol=1e-5)

    # The tensor is called "image" too, so here the values pick the signature.
    expected = np.asarray(decode_image(FILES[0]).resize((6, 4), Image.Resampling.BILINEAR))[None]
    model = rowcall.load(echo("uint8", (None, 4, 6, 3)), image_layout="nhwc-bgr")
    np.testing.assert_array_equal(predict(model, {"image": FILES[:1]})["pixels"], expected[..., ::-1])
    np.testing.assert_array_equal(predict(model, {"image": expected})["pixels"], expected)
    grey = rowcall.load(echo("float32", (None, 1, None, None)), image_size=5, image_mean=0)
    expected = decode_image(FILES[0]).convert("L").resize((5, 5), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(predict(grey, FILES[:1])["pixels"][0, 0] * 255, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "message"),
    [
        ("f4", (None, 9), {"image_size": 3}, "one input of four axes"),
        ("f4", (None, 3, 8, 8), {"image_size": 9}, "image_size=: expected a size that fits"),
        ("f4", (None, 3, None, None), {"image_mean": 0.5}, "give image_size="),
        ("f4", (None, 3, 8, 3), {"image_size": 8}, "give image_layout="),
        ("f4", (None, 3, 8, 8), {"image_size": 8}, "how pixels were scaled.*image_mean=0"),
        ("u1", (None, 3, 8, 8), {"image_mean": 0.5}, "for an input of floats"),
        ("f4", (None, 3, 8, 8), {"image_mean": "123.7,116.3,103.5"}, "divide by 255"),
        ("f4", (None, 3, 8, 8), {"image_std": "1,0,1"}, "above 0"),
        ("f4", (None, 3, 8, 8), {"image_size": 8.5}, "480x640"),
    ],
)
def test_options_that_do_not_fit_are_refused(dtype, shape, options, message):
    with pytest.raises(InvalidInput, match=message):
        rowcall.load(echo(dtype, shape), **options)


def test_a_request_carries_bytes_base64_or_a_form(folder, tmp_path):
    expected, text = by_transformers(folder, FILES), base64.b64encode(FILES[0]).decode()
    (tmp_path / "cat.jpg").write_bytes(FILES[0])
    server = Running(folder)
    url, client = f"http://{server.address}/models/m/predict", requests.Session()
    client.trust_env = False
    try:
        for body in (["--data-binary", "@cat.jpg"], ["-F", "file=@cat.jpg"]):
            command = [need("curl"), "-s", "--noproxy", "*", *body, f"{url}?top_k=2"]
            answer = json.loads(subprocess.check_output(command, cwd=tmp_path))
            assert answer["top_class"][0] == answer["label"] == ["cat", "dog", "hen"][expected[0].argmax()]
            np.testing.assert_allclose(answer["top_score"], np.sort(expected[0])[:0:-1], atol=1e-5)
        line = curl_line(
            f"http://{server.address}/v2/models/m/infer", describe(rowcall.load(folder)), with_key=False
        )
        printed = subprocess.check_output(line.replace("photo.jpg", "cat.jpg"), shell=True, cwd=tmp_path)
        assert json.loads(printed)["label"] == answer["label"]
        for value in (text, f"data:image/jpeg;base64,{text}"):
            answer = client.post(url, json={"image": value}).json()
            np.testing.assert_allclose(answer["scores"], expected[0], atol=1e-5)
        answers = client.post(url, files=[("image", file) for file in FILES]).json()
        np.testing.assert_allclose([each["scores"] for each in answers], expected, atol=1e-5)
        form = {"Content-Type": "multipart/form-data; boundary=b"}
        for request, message in [
            ({"json": {"image": str(tmp_path / "cat.jpg")}}, "no URL or path"),
            ({"data": FILES[0][:900]}, "damaged"),
            ({"files": {"image": FILES[0]}, "data": {"top_k": 1}}, "options go in the URL"),
            ({"data": b"--b\r\n\r\n" + FILES[0], "headers": form}, "its last boundary"),
        ]:
            reply = client.post(url, **request)
            assert reply.status_code == 400 and message in reply.json()["error"]
        described = client.get(f"http://{server.address}/openapi.json").json()["paths"]["/models/m/predict"]
        assert "multipart/form-data" in described["post"]["requestBody"]["content"]
    finally:
        server.stop()


def test_only_an_image_needs_pillow():
    program = """
import sys; sys.modules["PIL"] = None
import rowcall
specs = [rowcall.TensorSpec("x", "f4", (None, 3, 2, 2))]
model = rowcall.load(lambda x: x, signature=rowcall.Signature(specs, specs), image_size=2, image_mean=0)
rowcall.Engine(model).predict([b"file"])
"""
    assert (
        "[images]" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )
