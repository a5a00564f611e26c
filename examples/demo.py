"""Serve a scikit-learn pipeline, call it with JSON records, and time it beside scikit-learn itself."""

import json
import subprocess
import sys
import time
from http.client import HTTPConnection
from statistics import median

import numpy as np
from make_penguins import train


def timed(call, rows):
    """Each row's answer, and the median time of a call in milliseconds."""
    answers, times = [], []
    for row in rows:
        started = time.perf_counter()
        answers.append(call(row))
        times.append(1e3 * (time.perf_counter() - started))
    return answers, median(times)


def ask(record):
    client.request("POST", "/models/penguins/predict", json.dumps(record).encode())
    return json.load(client.getresponse())


pipeline, held_out = train(".")
features = held_out.drop(columns="species")
records = features.to_dict("records")
print("Trained penguins.joblib: a one-hot encoder, a scaler and a forest of 100 trees.\n")

command = [sys.executable, "-m", "rowcall", "serve", "penguins.joblib", "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        banner = server.stdout.readline() or sys.exit("the server did not start")
        client = HTTPConnection(banner.split("//")[1].strip(), timeout=30)
        print(f"{banner}POST {json.dumps(records[0])}\n  -> {json.dumps(ask(records[0]))}\n")
        replies, served = timed(ask, records)
    finally:
        server.terminate()

expected, library = timed(pipeline.predict_proba, [features[n : n + 1] for n in range(len(features))])
difference = np.abs(np.concatenate(expected) - [reply["probabilities"] for reply in replies]).max()
print(f"""{len(records)} penguins, one at a time:
  scikit-learn's predict_proba, in this process  {library:6.2f} ms each
  rowcall, over HTTP                             {served:6.2f} ms each, {library / served:.0f} times as fast
  largest difference in a probability            {difference:6.2g}

Try next:
  .venv/bin/rowcall serve penguins.joblib      # prints a curl line; /ui has a form
  .venv/bin/rowcall evaluate penguins.joblib penguins.csv --label species""")
