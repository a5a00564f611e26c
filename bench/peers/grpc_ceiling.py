"""grpcio's own ceiling: `python grpc_ceiling.py aio|threads PORT` answers every inference with nothing."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import uvloop


def listening(server, handler):
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(handler)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)]
    )
    server.add_insecure_port(f"127.0.0.1:{sys.argv[2]}")
    return server


async def on_a_loop():
    async def nothing(request, context):
        return b""

    await (server := listening(grpc.aio.server(), nothing)).start()
    print(flush=True)
    await server.wait_for_termination(120)


if sys.argv[1] == "aio":
    uvloop.run(on_a_loop())
else:
    (server := listening(grpc.server(ThreadPoolExecutor(2)), lambda request, context: b"")).start()
    print(flush=True)
    server.wait_for_termination(120)
