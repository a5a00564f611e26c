"""Load from wrk: one thread, a fixed number of connections, one row a request."""

import json
import shutil
import subprocess
import sys

from bench import WORK

SCRIPT = """
wrk.method = "POST"
wrk.body = io.open(%s, "rb"):read("*a")
function done(summary, latency)
  local e = summary.errors
  local errors = e.connect + e.read + e.write + e.status + e.timeout
  io.write(string.format('\\n{"requests": %%d, "seconds": %%f, "p99": %%f, "errors": %%d}',
    summary.requests, summary.duration / 1e6, latency:percentile(99) / 1e3, errors))
end
"""
# It sends the lines of the body in turn.
VARIED = """
local requests, sent = {}, 0
function init()
  for line in wrk.body:gmatch("[^\\n]+") do table.insert(requests, wrk.format(nil, nil, nil, line)) end
end
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end
"""


def start(server, row, connections, seconds):
    return _start(server, *server.request(row), connections, seconds)


def start_varied(server, bodies, connections, seconds):
    """The bodies are JSON, each on one line."""
    headers = {"Content-Type": "application/json"}
    return _start(server, headers, "\n".join(bodies).encode(), connections, seconds, VARIED)


def _start(server, headers, body, connections, seconds, more=""):
    if not shutil.which("wrk"):
        sys.exit("the serving benchmarks need wrk: apt-get install wrk")
    (WORK / "body").write_bytes(body)
    (WORK / "load.lua").write_text(SCRIPT % json.dumps(str(WORK / "body"), ensure_ascii=False) + more)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s", "-s", WORK / "load.lua"]
    command += [f"-H{name}: {value}" for name, value in headers.items()]
    return subprocess.Popen(
        [*command, f"http://127.0.0.1:{server.port}{server.path}"], stdout=subprocess.PIPE
    )


def result(wrk):
    figures = json.loads(wrk.communicate()[0].splitlines()[-1])
    if figures["errors"] or not figures["requests"]:
        raise RuntimeError(f"requests failed under load: {figures}")
    return figures | {"rate": figures["requests"] / figures["seconds"]}
