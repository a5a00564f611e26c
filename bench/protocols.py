"""GraphPipe against HTTP, gRPC against Triton, goodput under overload, and Triton as a remote model."""

import asyncio
import re
import time
from dataclasses import replace
from statistics import median

import numpy as np

import rowcall
from bench import ROUNDS, by_name, grpc_load, load, servers, verdict
from bench.workloads import WORKLOADS, session
from rowcall.wire.oip import grpc_codec


def run():
    workload, random = WORKLOADS["tiny"], np.random.default_rng(0)
    model, rows = workload.model(), [workload.rows(random, 1) for _ in range(200)]
    answer = session(model).run(None, rows[0])[0]
    print(f"\nprotocols: tiny, {workload.connections} connections", flush=True)

    def over_http(server):
        load.result(load.start(server, rows, workload.connections, 1))
        np.testing.assert_allclose(server.ask(rows[0]), answer.ravel(), atol=1e-4)
        return load.result(load.start(server, rows, workload.connections, 3))["rate"]

    with servers.rowcall(model, workload, rows[0]) as server:
        rounds = by_name(
            over_http, {"HTTP, binary": server, "GraphPipe": replace(server, encoding="graphpipe")}
        )
    for name in rounds[0]:
        print(f"  {name:<18}{median(r[name] for r in rounds):9,.0f} a second")
    verdict("GraphPipe over binary HTTP", (r["GraphPipe"] / r["HTTP, binary"] for r in rounds), 0.7)


def run_grpc(seconds=3):
    """Every reply is held against ONNX Runtime's answer for its row."""
    workload = WORKLOADS["tiny"]
    model, rows = workload.model(), workload.rows(np.random.default_rng(0), 4096)["x"]
    expected = session(model).run(None, {"x": rows})[0]
    messages = [grpc_codec.encode_request("model", "", {"x": x[None]}, []).SerializeToString() for x in rows]
    shapes = {"64 connections": (64, 1), "64 streams on one": (1, 64)}
    peers = [(servers.rowcall, workload.triton), *((servers.triton, each) for each in workload.sweep)]
    rates = {(peer, shape): [] for peer in peers for shape in shapes}
    print("\ngrpc: tiny, with a deadline", flush=True)
    for number in range(ROUNDS):
        for peer in peers[:: (-1) ** number]:
            start, batching = peer
            with start(model, replace(workload, triton=batching), {"x": rows[:1]}, grpc=True) as server:
                for shape, (connections, streams) in shapes.items():
                    rate, answers = grpc_load.run(server.grpc_port, messages, connections, streams, seconds)
                    values = np.frombuffer(
                        b"".join(reply[-expected[0].nbytes :] for _, reply in answers), "f4"
                    )
                    np.testing.assert_allclose(values, expected[[i for i, _ in answers]].ravel(), atol=1e-4)
                    rates[peer, shape].append(rate)
    for shape in shapes:
        ours, *tuned = (rates[peer, shape] for peer in peers)
        theirs = max(tuned, key=median)
        print(f"  {shape:<18} rowcall {median(ours):7,.0f}, Triton {median(theirs):7,.0f} a second")
        verdict(f"over Triton, {shape}", (a / b for a, b in zip(ours, theirs, strict=True)), 2.5)


def run_overload():
    """Requests come at a fixed rate, whatever becomes of them. A good one is answered within a second."""
    workload = WORKLOADS["minilm"]
    model, row = workload.model(), workload.rows(np.random.default_rng(0), 1)
    print("\noverload: minilm, requests with a timeout of 1 s", flush=True)
    shares, growths = [], []
    with servers.rowcall(model, workload, row) as server:
        headers, body = server.request(row)
        body = body.replace(
            b'"binary_data_output":true', extra := b'"binary_data_output":true,"timeout":1000000'
        )
        size = int(headers["Inference-Header-Content-Length"]) + len(extra) - len('"binary_data_output":true')
        head = f"POST {server.path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
        request = f"{head}Inference-Header-Content-Length: {size}\r\n\r\n".encode() + body
        load.result(load.start(server, row, workload.connections, 2))
        for _ in range(ROUNDS):
            peak = load.result(load.start(server, row, workload.connections, 5))["rate"]
            asyncio.run(goodput(server.port, request, 2 * peak, 3))
            before = servers.memory(server.pid)
            shares.append(asyncio.run(goodput(server.port, request, 2 * peak, 12)) / peak)
            growths.append(servers.memory(server.pid) / before)
    verdict("goodput at twice the peak, over the peak", shares, 0.9)
    verdict("memory after over before", max(growths), 1.05, at_most=True)


async def goodput(port, request, rate, seconds):
    idle, good, began = [], [], time.monotonic()

    async def call():
        sent = time.monotonic()
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"\nContent-Length: (\d+)", head)[1]))
        idle.append((reader, writer))
        assert head[9:12] in (b"200", b"503"), head
        if head[9:12] == b"200" and time.monotonic() - sent <= 1:
            good.append(time.monotonic() - began)

    async with asyncio.TaskGroup() as calls:
        for number in range(int(rate * seconds)):
            if (ahead := began + number / rate - time.monotonic()) > 0:
                await asyncio.sleep(max(ahead, 0.01))
            calls.create_task(call())
    for _, writer in idle:
        writer.close()
    return sum(1 < at <= seconds for at in good) / (seconds - 1)  # while the load was on, and steady


def run_remote():
    """Not a timing: Triton takes 32 rows a request, and an engine in front of it takes any number."""
    workload = WORKLOADS["tiny"]
    model, rows = workload.model(), workload.rows(np.random.default_rng(0), 1000)
    print("\nremote: Triton's Python backend behind an engine", flush=True)
    with servers.triton(model, workload, {"x": rows["x"][:1]}, grpc=True) as server:
        for url in (
            f"http://127.0.0.1:{server.port}/v2/models/model",
            f"grpc://127.0.0.1:{server.grpc_port}/model",
        ):
            with rowcall.Engine(url, cache=rowcall.Cache()) as engine:
                for _ in range(2):
                    np.testing.assert_allclose(
                        engine.predict(rows)["y"], session(model).run(None, rows)[0], atol=1e-4
                    )
                print(
                    f"  {url.partition(':')[0]}: right, {engine.replicas[0].independence}, {engine.stats()}"
                )
