"""Edge markers, placement and cutting, on `onnx_ir` graphs and models."""

from rowcall.device import Device
from rowcall.graph.cutting import cut
from rowcall.graph.markers import mark_edges, place, placement, unmark_edges

__all__ = ["Device", "cut", "mark_edges", "place", "placement", "unmark_edges"]
