"""`python flights_memory.py MODEL DATA OUT` predicts to a file, and prints the rows and the peak memory."""

import json
import sys

from file_routes import peak_memory

import rowcall

if __name__ == "__main__":
    model, data, out = sys.argv[1:]
    print(json.dumps({"rows": rowcall.predict(model, data, to=out).rows, "memory": peak_memory()}))
