"""From an image to a network's pixels. Pillow is imported only when the first image comes."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # height and width

BILINEAR, BICUBIC = 2, 3  # Pillow's numbers, which transformers stores
_MOST_RESIZED = 1 << 25  # pixels: a thin strip grows when its short side does


class Preparation(Protocol):
    @property
    def side(self) -> int | None:
        """A larger image is first made this small, so it need not be decoded in more detail."""

    def facts(self) -> object:
        """All that decides the pixels, for a fingerprint."""

    def __call__(self, image: "Image") -> Array: ...


@dataclass(frozen=True, kw_only=True)
class Steps:
    """Resize, cut out the centre, scale and normalize, with the arithmetic of transformers' processors."""

    size: int | Size | None
    """One number is the shorter side."""
    resample: int = BILINEAR
    crop: Size | None = None
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: str = "RGB"  # or "BGR", or "L" for grey
    channels_last: bool = False

    @property
    def side(self) -> int | None:
        return max(self.size) if isinstance(self.size, tuple) else self.size

    def facts(self) -> object:
        return astuple(self)

    def __call__(self, image: "Image") -> Array:
        image = image.convert("L") if self.channels == "L" else image
        # Resizing only the centre would be quicker, but rounds some pixels the other way.
        height, width = _resized(image, self.size)
        image = image.resize((width, height), self.resample)
        if self.crop:  # what lies outside is black
            top, left = (height - self.crop[0]) // 2, (width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        bands = [np.asarray(image.getchannel(name)) for name in self.channels]
        planes = [values.take(band) for values, band in zip(self._values, bands, strict=True)]
        return np.stack(planes, axis=-1 if self.channels_last else 0)

    @cached_property
    def _values(self) -> Array:
        """For each channel: what each of the 256 levels becomes."""
        levels = np.tile((np.arange(256) * self.scale).astype(np.float32), (len(self.channels), 1))
        mean, std = (np.array(each, np.float32)[:, None] for each in (self.mean, self.std))
        return np.asarray((levels - mean) / std)


def not_too_thin(image: "Image") -> "Image":
    """For transformers' processors, which turn a thin strip into gigabytes or into no pixels at all."""
    _resized(image, 512)
    return image


def _resized(image: "Image", size: int | Size | None) -> Size:
    """The size that the image is to get. One that would take too much memory is refused."""
    width, height = image.size
    if isinstance(size, int):
        longer = int(size * max(height, width) / min(height, width))
        size = (longer, size) if width <= height else (size, longer)
    height, width = size or (height, width)
    if height * width > _MOST_RESIZED:
        came = f"{width:,} x {height:,}"
        raise InvalidInput(f"expected at most {_MOST_RESIZED:,} pixels after resizing, got {came}")
    return height, width
