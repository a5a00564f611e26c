"""Load from wrk: one thread, a fixed number of connections, one row a request."""

import json
import shutil
import subprocess
import sys

from bench import WORK

SCRIPT = """
wrk.method = "POST"
local requests, sent = {}, 0
function init()
  local file = io.open(%s, "rb")
  for size in file:lines() do table.insert(requests, wrk.format(nil, nil, nil, file:read(tonumber(size)))) end
end
function request()
  sent = sent + 1
  return requests[sent %% #requests + 1]
end
function done(summary, latency)
  local e = summary.errors
  local errors = e.connect + e.read + e.write + e.status + e.timeout
  io.write(string.format('\\n{"requests": %%d, "seconds": %%f, "p99": %%f, "errors": %%d}',
    summary.requests, summary.duration / 1e6, latency:percentile(99) / 1e3, errors))
end
"""


def start(server, rows, connections, seconds, pause=0):
    """It sends the rows in turn. They have one shape, and so the same headers.

    With a `pause`, each connection waits about that many milliseconds before a request.
    """
    headers, bodies = zip(*map(server.request, [rows] if isinstance(rows, dict) else rows), strict=True)
    return _start(server, headers[0], bodies, connections, seconds, pause)


def start_varied(server, bodies, connections, seconds):
    """The bodies are JSON."""
    return _start(server, {"Content-Type": "application/json"}, map(str.encode, bodies), connections, seconds)


def _start(server, headers, bodies, connections, seconds, pause=0):
    if not shutil.which("wrk"):
        sys.exit("the serving benchmarks need wrk: apt-get install wrk")
    (WORK / "body").write_bytes(b"".join(b"%d\n%b" % (len(body), body) for body in bodies))
    pauses = f"function delay() return math.random({2 * pause}) end" if pause else ""
    (WORK / "load.lua").write_text(SCRIPT % json.dumps(str(WORK / "body"), ensure_ascii=False) + pauses)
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
