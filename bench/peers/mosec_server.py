"""mosec at its best: bare tensor bytes in and out, with no checks. SETTINGS describes the model."""

import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from mosec import Server, Worker

SETTINGS = json.loads(os.environ["SETTINGS"])


class Inference(Worker):
    def __init__(self):
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(SETTINGS["model"], options)
        self.row = np.dtype([(name, dtype, shape) for name, dtype, shape in SETTINGS["inputs"]])

    def deserialize(self, data):
        return data

    def serialize(self, data):
        return data

    def forward(self, data):
        batched = isinstance(data, list)
        rows = np.frombuffer(b"".join(data) if batched else data, self.row)
        output = self.session.run(None, {name: rows[name] for name in self.row.names})[0]
        return [row.tobytes() for row in output] if batched else output.tobytes()


if __name__ == "__main__":
    server = Server()
    server.append_worker(Inference, num=2, max_batch_size=SETTINGS["batch"], max_wait_time=SETTINGS["wait"])
    server.run()
