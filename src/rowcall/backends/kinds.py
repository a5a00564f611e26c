"""The kinds of model that have faster forms. Asking for a model's kind imports no library."""

from rowcall.models.model import Model


class TabularModel(Model):
    """A scikit-learn estimator or a booster."""


class TorchNetwork(Model):
    """A PyTorch module or an exported program."""


class OnnxNetwork(Model):
    """An ONNX graph."""
