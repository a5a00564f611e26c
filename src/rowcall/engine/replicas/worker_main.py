"""What a worker process does: load the model, then answer each time that the bell rings."""

import os
import pickle
import socket

from rowcall import host
from rowcall.engine.replicas.shared_memory import Segment
from rowcall.engine.replicas.worker_error import Failure
from rowcall.models.model import Model, call


def main(bell_descriptor: int, segment_descriptor: int) -> None:
    for descriptor in (bell_descriptor, segment_descriptor):
        os.set_inheritable(descriptor, False)
    bell, segment = socket.socket(fileno=bell_descriptor), Segment(segment_descriptor)
    if not bell.recv(1):  # no code of the user's runs before the parent has tied this process to itself
        return
    try:
        model = pickle.loads(segment.take())
    except BaseException as error:
        segment.put(Failure.of(error, "a worker process cannot load the model:"))
        bell.send(b"!")
        return
    host.release_memory()
    segment.put(None)
    bell.send(b"!")
    while bell.recv(1):
        _answer(model, segment)
        bell.send(b"!")
    model.close()


def _answer(model: Model, segment: Segment) -> None:
    try:
        segment.put(call(model, segment.take()))
    except BaseException as error:
        segment.put(Failure.of(error, "the model raised"))
