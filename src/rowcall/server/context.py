"""What the handlers of every transport and API share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rowcall.server.access import Access
from rowcall.server.limits import Limits
from rowcall.server.repository.repository import Repository
from rowcall.server.router import Router
from rowcall.server.ui.history import History

if TYPE_CHECKING:  # it imports pyarrow
    from rowcall.server.capture.capture import Capture


@dataclass
class ServerContext:
    repository: Repository
    router: Router
    access: Access
    limits: Limits
    history: History
    capture: "Capture | None" = None
    is_open: bool = False  # it listens beyond loopback, with no key
