"""On real flights: serve a record with its reasons, and score a million rows beside XGBoost itself."""

import json
import subprocess
import sys
from http.client import HTTPConnection
from time import perf_counter

import make_flights
import make_penguins
import numpy as np
import pyarrow.parquet as pq
from make_flights import COLUMNS, STRINGS

import rowcall

RECORD = dict(zip(COLUMNS, ["UA", "EWR", "ORD", 7, 18, 45, 719], strict=True))


def served(record):
    command = [sys.executable, "-m", "rowcall", "serve", "flights.ubj", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            banner = server.stdout.readline() or sys.exit("the server did not start")
            client = HTTPConnection(banner.split("//")[1].strip(), timeout=120)
            client.request("POST", "/models/flights/predict?reasons=2", json.dumps(record).encode())
            return client.getresponse().read().decode()
        finally:
            server.terminate()


def with_xgboost():
    frame = pq.read_table("flights.parquet", columns=COLUMNS, read_dictionary=STRINGS).to_pandas()
    return trained.predict_proba(frame)


def with_rowcall():
    return rowcall.predict(model, "flights.parquet", keep="")["probabilities"]


def timed(call):
    """The result and the seconds of a second call, when everything is loaded."""
    call()
    started = perf_counter()
    return call(), perf_counter() - started


make_penguins.train(".")  # for the guides
trained = make_flights.train(".")
print("Trained flights.ubj: 100 XGBoost trees that say whether a flight arrives late.\n")
print(f"POST /models/flights/predict?reasons=2 {json.dumps(RECORD)}", flush=True)
print(f"  -> {served(RECORD)}\n", flush=True)

model = rowcall.load("flights.ubj")
expected, library = timed(with_xgboost)
answers, ours = timed(with_rowcall)
difference = np.abs(np.stack(answers.to_numpy()) - expected).max()
print(f"""{len(answers):,} flights from Parquet, with strings and gaps:
  XGBoost's predict_proba              {library:5.2f} s
  rowcall.predict                      {ours:5.2f} s, {library / ours:.1f} times as fast
  largest difference in a probability  {difference:5.2g}

Try next:
  .venv/bin/rowcall serve flights.ubj    # prints a curl line; /ui has a form
  .venv/bin/rowcall evaluate flights.ubj flights.parquet --label late --report report.html""")
