"""An audio file's bytes as one channel of samples."""

import io
import re
from contextlib import suppress
from itertools import islice

import numpy as np

from rowcall.backends.file_bytes import file_bytes
from rowcall.errors import InvalidInput, needs_extra
from rowcall.tensors import Array

with needs_extra("audio", "Audio"):
    import soundfile
    import soxr

MIN_SECONDS, MAX_SECONDS = 0.1, 1200
MAX_SAMPLES = 1 << 27  # of all channels, which is 20 minutes of stereo at 48 kHz
_UNKNOWN = 1 << 62  # libsndfile gives the largest length for a stream that states none
_ID3V1 = re.compile(rb"\ATAG.{125}", re.DOTALL)  # a tag at the end of an MP3 file
_STARTS = {
    "OGG": re.compile(rb"OggS\x00\x02"),
    "FLAC": re.compile(rb"fLaC[\x00\x80]\x00\x00\x22"),
    **dict.fromkeys(("WAV", "WAVEX"), re.compile(rb"RIFF....WAVE(?:fmt |JUNK|bext|LIST)", re.DOTALL)),
}


def decode_audio(data: bytes, rate: int, max_seconds: float = MAX_SECONDS) -> Array:
    """The mean of the channels, as float32 at `rate` samples a second."""
    data = file_bytes(data)
    try:
        with soundfile.SoundFile(stream := io.BytesIO(data)) as file:
            _check_length(file, max_seconds)
            # A codec that cannot seek, such as GSM, must be told how much to read.
            samples = file.read(file.frames, dtype="float32", always_2d=True).mean(axis=1)
            own_rate = file.samplerate
            if _goes_on(file.format, stream):
                raise InvalidInput(
                    f"expected audio that states its length, got more than the {file.frames / own_rate:,.1f} "
                    "seconds that it states: send joined files one by one, and convert a stream to WAV"
                )
    except soundfile.LibsndfileError as error:
        came = f"{len(data):,} bytes that start with {data[:16]!r}" if data else "an empty file"
        raise InvalidInput(
            f"expected a WAV, FLAC, MP3 or Ogg file's bytes, got {came}: {error.error_string}"
        ) from None
    if (seconds := len(samples) / own_rate) < MIN_SECONDS:
        raise InvalidInput(f"expected at least {MIN_SECONDS} seconds of audio, got {seconds:.3f}")
    if not np.isfinite(samples).all():
        raise InvalidInput("expected audio, got samples that are NaN or infinite")
    return np.asarray(samples if own_rate == rate else soxr.resample(samples, own_rate, rate))


def _check_length(file: soundfile.SoundFile, max_seconds: float) -> None:
    """From the header. No more than that is ever decoded."""
    if file.frames >= _UNKNOWN:
        raise InvalidInput("expected audio that states its length, got a stream: save it to a file")
    if (seconds := file.frames / file.samplerate) > max_seconds:
        raise InvalidInput(f"expected at most {max_seconds:,} seconds of audio, got {seconds:,.1f}: cut it")
    if (count := file.frames * file.channels) > MAX_SAMPLES:
        raise InvalidInput(
            f"expected at most {MAX_SAMPLES:,} samples in all channels, got {count:,}: cut it or make it mono"
        )


def _goes_on(format: str, stream: io.BytesIO) -> bool:
    """libsndfile stops early in joined files, and in an MP3 of variable bit rate without a header."""
    if format == "MP3":
        with suppress(soundfile.LibsndfileError):
            rest = soundfile.info(io.BytesIO(_ID3V1.sub(b"", stream.read())))
            return bool(rest.duration > MIN_SECONDS)
    return format in _STARTS and len(list(islice(_STARTS[format].finditer(stream.getvalue()), 2))) > 1
