"""An image file's bytes as upright RGB pixels."""

import io
from contextlib import suppress

import numpy as np

from rowcall.backends.file_bytes import file_bytes
from rowcall.errors import InvalidInput, needs_extra

with needs_extra("images", "An image"):
    from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others start a program

_TOO_LARGE = f"expected an image of at most {MAX_PIXELS // 10**6} megapixels"
# By EXIF orientation. `ImageOps.exif_transpose` would also write the EXIF again, which damage makes fail.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes, *, draft: int | None = None) -> Image.Image:
    """The first frame, without its alpha. With `draft`, a JPEG may shrink to sides of that many pixels."""
    data = file_bytes(data)
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise InvalidInput(f"{_TOO_LARGE}, got {image.width:,} x {image.height:,}")
        if image.format == "BMP" and image.tile[0][0] == "bmp_rle":  # 92 bytes kept Pillow busy for seconds
            raise InvalidInput("expected a BMP file without compression, got RLE: save it as PNG")
        if draft:
            image.draft("RGB", (draft, draft))
        image.load()
        turn, rgb = _turn_of(image), _as_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)
    except (InvalidInput, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidInput(f"{_TOO_LARGE}, got more") from None
    except UnidentifiedImageError:
        came = f"{len(data):,} bytes that start with {data[:16]!r}" if data else "an empty file"
        raise InvalidInput(f"expected a JPEG, PNG, WebP, GIF, BMP or TIFF file's bytes, got {came}") from None
    except Exception as error:  # damage can make a decoder raise nearly anything
        raise InvalidInput(f"expected an image, got a damaged file: {error}") from None


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # viewers also show a picture whose EXIF is damaged as it is stored
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would make every value over 255 white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InvalidInput("expected an image of 8 or 16 bits a channel, got 32, which has no fixed range")
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")
