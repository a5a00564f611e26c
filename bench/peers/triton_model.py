"""The model.py of Triton's Python backend. SETTINGS describes the model."""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, os.environ["PEER_PACKAGES"])  # first: under NumPy 2 the backend sends empty tensors

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend

SETTINGS = json.loads(os.environ["SETTINGS"])


class TritonPythonModel:
    def initialize(self, arguments):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(SETTINGS["model"], options)
        self.output = self.session.get_outputs()[0].name

    def execute(self, requests):
        inputs = {}
        for name, _, _ in SETTINGS["inputs"]:
            rows = [backend.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
            inputs[name] = rows[0] if len(rows) == 1 else np.concatenate(rows)
        output = self.session.run(None, inputs)[0]
        responses, start = [], 0
        for own in rows:
            tensor = backend.Tensor(self.output, output[start : (start := start + len(own))])
            responses.append(backend.InferenceResponse([tensor]))
        return responses
