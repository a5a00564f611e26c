"""PyTorch modules, exported programs, and Hugging Face models with safetensors weights."""

from rowcall.errors import needs_extra

with needs_extra("torch", "A PyTorch model"):
    import torch  # noqa: F401
