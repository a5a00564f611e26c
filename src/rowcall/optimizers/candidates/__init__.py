"""The faster forms of a network, one file each."""

from rowcall.optimizers.candidates.candidate import Candidate
from rowcall.optimizers.candidates.onnx_half import OnnxHalf
from rowcall.optimizers.candidates.onnx_runtime import OnnxRuntime
from rowcall.optimizers.candidates.openvino import OpenVino
from rowcall.optimizers.candidates.pytorch_half import PytorchHalf

# The closest to the original come first. A later one is kept only if it is clearly faster.
CANDIDATES: list[Candidate] = [OnnxRuntime(), OpenVino("bfloat16"), PytorchHalf("float16"), OnnxHalf()]
