"""Memory that a parent shares with its worker. It has no name, so it goes with its last holder."""

import os
import pickle
from typing import Any

_KEPT = 64 << 20  # bytes: the pages of a larger message are handed back once it is read


class SharedMemory:
    """Holds one message. The two sides take turns. An array's bytes are copied once in and once out."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.file = open(os.memfd_create("rowcall") if descriptor is None else descriptor, "r+b", 0)  # noqa: SIM115

    def put(self, message: object) -> None:
        with open(self.file.fileno(), "wb", closefd=False) as writer:
            writer.seek(0)
            pickle.dump(message, writer, protocol=5)

    def take(self) -> Any:
        with open(self.file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            message = pickle.load(reader)
            if reader.tell() > _KEPT:
                self.file.truncate(0)
        return message
