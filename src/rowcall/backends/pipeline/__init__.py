"""A model that `rowcall split` has cut into stages. Nothing here needs `onnx_ir`."""

from rowcall.backends.pipeline.model import PipelineModel

__all__ = ["PipelineModel"]
