"""Any network of pixels as a model of image files, by the options that start with `image_`."""

from functools import partial

from rowcall.backends.images.model import ImageModel
from rowcall.backends.images.preparation import Size, Steps
from rowcall.errors import InvalidInput, Option
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, title_of
from rowcall.models.with_method import WithMethod
from rowcall.tensors import TensorSpec, listed
from rowcall.tensors.methods import RAW


def with_images(network: Model, config: ModelConfig) -> Model:
    inputs, option = network.signature.inputs, Option(config.image_options[0])
    if RAW in network.methods:
        raise InvalidInput(option, f" is for a model that takes only tensors, got {title_of(network)}")
    if len(inputs) != 1 or inputs[0].is_string or len(inputs[0].shape or range(4)) != 4:
        came = listed(map(str, inputs))
        raise InvalidInput(option, f" is for a model with one input of four axes, got {came}")
    return WithMethod(
        network, RAW, partial(ImageModel, title_of(network), _steps(inputs[0], config), None, ())
    )


def _steps(spec: TensorSpec, config: ModelConfig) -> Steps:
    shape = (spec.shape or (None,) * 4)[1:]
    layout = config.image_layout or _layout_of(spec, shape)
    last = layout.startswith("nhwc")
    count, *sides = (shape[2], *shape[:2]) if last else shape
    channels = "L" if count == 1 else "BGR" if layout.endswith("bgr") else "RGB"
    if count not in (None, 1, 3):
        raise InvalidInput(Option("image_layout", layout), f": expected 1 or 3 channels there, got {spec}")
    size, crop = config.image_size, _square(config.image_crop)
    if not crop:
        size = _square(size) or ((sides[0], sides[1]) if sides[0] and sides[1] else None)
        if size is None:
            raise InvalidInput(f"{spec} takes any size, so give ", Option("image_size"))
    fed = crop or _square(size) or ()
    if any(side not in (None, length) for side, length in zip(sides, fed, strict=True)):
        option = Option("image_crop" if crop else "image_size")
        raise InvalidInput(option, f": expected a size that fits {spec}, got {'x'.join(map(str, fed))}")
    for name in ("image_mean", "image_std"):
        if (values := getattr(config, name)) and spec.dtype.kind != "f":
            raise InvalidInput(Option(name), f" is for an input of floats, got {spec}")
        if values and len(values) not in (1, len(channels)):
            raise InvalidInput(Option(name), f": expected one value for each channel of {spec}, got {values}")
        if values and max(values) > 1:
            raise InvalidInput(
                Option(name), f": expected at most 1, as pixels go from 0 to 1, got {values}: divide by 255"
            )
    if spec.dtype.name in ("bool", "int8"):
        raise InvalidInput(f"expected an input that holds the levels 0 to 255, got {spec}")
    if spec.dtype.kind == "f" and not (config.image_mean or config.image_std):
        raise InvalidInput(
            f"{spec} does not show how pixels were scaled in training, so give ",
            *(Option("image_mean"), " and ", Option("image_std"), ". For values from 0 to 1, give "),
            Option("image_mean", 0),
        )
    return Steps(
        size=size or max(fed),
        crop=crop,
        scale=1 / 255 if spec.dtype.kind == "f" else 1,
        mean=config.image_mean or (0.0,),
        std=config.image_std or (1.0,),
        channels=channels,
        channels_last=last,
    )


def _layout_of(spec: TensorSpec, shape: tuple[int | None, ...]) -> str:
    first, last = shape[0] in (1, 3), shape[2] in (1, 3)
    if first == last:
        raise InvalidInput(f"{spec} does not show where its channels are, so give ", Option("image_layout"))
    return "nchw" if first else "nhwc"


def _square(size: int | Size | None) -> Size | None:
    return (size, size) if isinstance(size, int) else size
