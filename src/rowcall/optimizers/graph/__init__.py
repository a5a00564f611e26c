"""A network as an ONNX graph, with the limits within which the graph is that network."""
