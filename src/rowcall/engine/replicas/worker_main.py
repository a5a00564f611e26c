"""What a worker process does: load the model, then answer each request that the parent signals."""

import os
import pickle
import socket

from rowcall import host
from rowcall.engine.replicas.shared_memory import SharedMemory
from rowcall.engine.replicas.worker_error import WorkerError
from rowcall.models.model import Model, call


def main(channel_descriptor: int, memory_descriptor: int) -> None:
    for descriptor in (channel_descriptor, memory_descriptor):
        os.set_inheritable(descriptor, False)
    channel, memory = socket.socket(fileno=channel_descriptor), SharedMemory(memory_descriptor)
    if not channel.recv(1):  # no code of the user's runs before the parent has tied this process to itself
        return
    try:
        code, data = memory.take()
        code.install()
        model = pickle.loads(data)
        del data
    except BaseException as error:
        memory.put(WorkerError.of(error, "a worker process cannot load the model:"))
        channel.send(b"!")
        return
    host.release_memory()
    memory.put(None)
    channel.send(b"!")
    while channel.recv(1):
        _answer(model, memory)
        channel.send(b"!")
    model.close()


def _answer(model: Model, memory: SharedMemory) -> None:
    try:
        inputs, config, method = memory.take()
        memory.put(call(model.methods[method], inputs, config))
    except BaseException as error:
        memory.put(WorkerError.of(error, "the model raised"))
