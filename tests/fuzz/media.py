"""Images, sounds, forms and rerank requests: each is refused as invalid, or read in full."""

import io
import json
import warnings
from contextlib import suppress

import numpy as np
import soundfile
from PIL import Image
from urllib3 import encode_multipart_formdata

import rowcall
from rowcall import InvalidInput, TensorSpec
from rowcall.backends.audio_file import decode_audio
from rowcall.backends.image_file import FORMATS, decode_image
from rowcall.wire.records.files import FileCodec
from rowcall.wire.rerank import EitherRerankRequest, RerankCodec
from tests.images import saved
from tests.serving import info_of, model_info

NOISE = np.random.default_rng(0)
FORM, TAKES_A_FILE = "multipart/form-data; boundary=b", model_info((None,), bytes)
_PAIRS = rowcall.Signature(
    [TensorSpec(name, str, [None]) for name in ("query", "document")], [TensorSpec("score", "f4", [None])]
)
RERANK, RERANKER = RerankCodec(), info_of(_PAIRS, gives_logits=True)


def image_file(data):
    with suppress(InvalidInput), warnings.catch_warnings(action="ignore"):
        assert decode_image(data, draft=len(data) % 2).mode == "RGB"


def image_files():
    image, exif = Image.fromarray(NOISE.integers(0, 256, (5, 9, 3), np.uint8)), Image.Exif()
    exif[274] = 6
    yield from (saved(image, kind, exif=exif) for kind in FORMATS)
    yield from (saved(image.convert(mode), "PNG") for mode in ("P", "LA", "1"))
    yield from (saved(image.convert("CMYK"), progressive=True), saved(Image.new("I;16", (3, 2)), "TIFF"))
    yield b"data:image/png;base64,iVBORw0KGgo="


def audio_file(data):
    with suppress(InvalidInput):
        samples = decode_audio(data, 1000, max_seconds=30)
        assert samples.dtype == np.float32 and samples.ndim == 1 and 100 <= len(samples) <= 30_000
        assert np.isfinite(samples).all()


def audio_files():
    for kind, subtype in [("WAV", "PCM_U8"), ("WAV", "FLOAT"), ("FLAC", None), ("MP3", None), ("OGG", None)]:
        soundfile.write(file := io.BytesIO(), NOISE.uniform(-0.1, 0.1, 900), 8000, subtype, format=kind)
        yield file.getvalue()


def form(data):
    """The first line is the Content-Type. Sent as files in another's form, the bytes come back unchanged."""
    content_type, _, body = data.partition(b"\n")
    with suppress(InvalidInput):
        FileCodec(content_type.decode("latin-1")).read(body, TAKES_A_FILE)
    body, content_type = encode_multipart_formdata([("a", ("a.jpg", data)), ("x", data[::-1])])
    assert FileCodec(content_type).read(body, TAKES_A_FILE)[1] == [{"x": data}, {"x": data[::-1]}]


def forms():
    body, _ = encode_multipart_formdata([("file", ("a.jpg", b"\xff\r\n--")), ("x", b"")], "b")
    return [b"%b\n%b" % (kind.encode(), body) for kind in (FORM, FORM.replace("=", "*=utf-8''"), "image/png")]


def rerank_request(data):
    """The documents are those that Python's own reader finds. Scored by length, the longest comes first."""
    try:
        body = RERANK.parse(data, EitherRerankRequest)
        RERANK.slow_size(body, None)
        request = RERANK.decode(body, None, RERANKER)
    except InvalidInput:
        return
    sent = json.loads(data.decode("utf-8-sig", "replace"))
    texts = [t if isinstance(t, str) else t["text"] for t in sent.get("documents") or sent.get("texts") or []]
    assert request.inputs["document"].tolist() == texts
    reply = json.loads(RERANK.encode(RERANKER, request, {"score": np.array([*map(len, texts)], "f4")})[0])
    lengths = [len(texts[rank["index"]]) for rank in (reply if isinstance(reply, list) else reply["results"])]
    assert lengths == sorted(map(len, texts), reverse=True)[: sent.get("top_n")]


def rerank_requests():
    for fields in (
        {"documents": ["a", {"text": "é b"}], "top_n": 1, "max_tokens_per_doc": 9, "return_documents": True},
        {"texts": ["", "b"], "raw_scores": True, "return_text": True, "model": "m"},
    ):
        yield json.dumps({"query": "q", **fields}).encode()
