"""Serve the example model, score its held-out rows through the server, and stop the server."""

import json
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

here = Path(__file__).parent
table = np.loadtxt(here / "digits.csv", delimiter=",", skiprows=1)
pixels, labels = table[:, :-1], table[:, -1]

command = [sys.executable, "-m", "rowcall", "serve", str(here / "digits.onnx"), "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        banner = server.stdout.readline()
        if not banner:
            sys.exit("the server did not start")
        print(banner, end="")
        client = HTTPConnection(banner.split("//")[1].strip(), timeout=30)
        tensor = {"name": "X", "datatype": "FP32", "shape": pixels.shape, "data": pixels.tolist()}
        client.request("POST", "/v2/models/digits/infer", json.dumps({"inputs": [tensor]}))
        outputs = {output["name"]: output["data"] for output in json.load(client.getresponse())["outputs"]}
    finally:
        server.terminate()

print(f"Scored {len(labels)} held-out digits: accuracy {np.mean(outputs['output_label'] == labels):.4f}")
print("""
Try next:
  .venv/bin/rowcall serve examples/digits.onnx      # prints a curl line to paste
  .venv/bin/rowcall inspect examples/digits.onnx""")
