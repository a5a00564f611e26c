"""What the page polls: the list of models, and the one that is open. Neither makes a model load."""

from collections import Counter
from heapq import nsmallest
from operator import itemgetter
from time import time
from typing import Any

import msgspec

from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError
from rowcall.server.rollout.status import status_of
from rowcall.server.slot import Slot
from rowcall.server.ui.health import Trouble, troubles_of

Document = dict[str, Any]  # only the page reads it

_TONES = "bad", "warn", "good"
_MAX_ERRORS = 10


def overview(server: ServerContext, words: str, limit: int) -> Document:
    """All models are counted. The first `limit` whose name or trouble has all the `words` are listed."""
    repository, wanted = server.repository, words.casefold().split()
    names = repository.versions.keys() | repository.rollouts.settings.keys()
    troubles = {name: troubles_of(repository, server.history, name) for name in names}
    tones = {name: _tone(each) for name, each in troubles.items()}
    matches = [
        name
        for name, each in troubles.items()
        if not wanted or all(map(" ".join([name, *(t.text for t in each)]).casefold().__contains__, wanted))
    ]
    called = {name for (name, _), slot in repository.slots.items() if slot.stats.requests}
    first = nsmallest(limit, matches, key=lambda name: (_TONES.index(tones[name]), name not in called, name))
    notices = [f"{source}: {text}" for source, text in repository.troubles.items() if source not in names]
    if repository.refused_edit:
        notices.append(
            f"The last edit of rowcall.toml was refused, and changes nothing: {repository.refused_edit}"
        )
    if server.capture and server.capture.trouble:
        notices.append(f"The capture drops rows, since {server.capture.trouble}")
    return {
        "total": len(names),
        "counts": Counter(tones.values()),
        "notices": notices,
        "only": min(names) if len(names) == 1 else None,
        "matches": len(matches),
        "models": [_row(server, name, troubles[name]) for name in first],
    }


def details(server: ServerContext, name: str, chosen: str | None) -> Document:
    """The figures are those of the `chosen` version, or else of all together."""
    repository, history, capture = server.repository, server.history, server.capture
    if name not in repository.versions and name not in repository.rollouts.settings:
        raise HttpError(404, f"This server has no model {name!r}.")
    slots, status = repository.versions.get(name, {}), status_of(repository, name)
    shown = [slots[chosen]] if chosen in slots else list(slots.values())
    tried = slots.get(chosen or "") or repository.defaults.get(name)  # the one that the form is for
    versions = [msgspec.structs.asdict(each) for each in status.versions]
    for each in versions:
        if slot := slots.get(each["version"]):
            each.update(loaded=slot.endpoint is not None, traffic=history.figures([slot]))
    return _row(server, name, troubles_of(repository, history, name)) | {
        "chosen": chosen if chosen in slots else None,
        "versions": versions,
        "promote": status.promote,
        "traffic": history.figures(shown),
        "steps": history.steps(shown),
        "queued": sum(slot.waiting_rows for slot in shown),
        "cached": any(slot.config.cache is not None for slot in shown),
        "errors": _last_errors(shown, with_messages=repository.rollouts.keeps_rows),
        "shows_data": repository.rollouts.keeps_rows,
        "capture": capture
        and {
            "written": sum(capture.written[name, slot.version] for slot in shown),
            "dropped": sum(capture.dropped[name, slot.version] for slot in shown),
        },
        "revision": tried and tried.available and f"{tried.version} {tried.description and tried.revision}",
        "signature": _signature_text(tried) if tried and tried.description else "",
    }


def _tone(troubles: list[Trouble]) -> str:
    return troubles[0].tone if troubles else "good"


def _row(server: ServerContext, name: str, troubles: list[Trouble]) -> Document:
    default = server.repository.defaults.get(name)
    figures = server.history.figures(list(server.repository.versions.get(name, {}).values()))
    return {
        "name": name,
        "default": default and default.version,
        "state": default.state if default else "unloaded",
        "tone": _tone(troubles),
        "troubles": [each._asdict() for each in troubles],
        "traffic": {key: figures[key] for key in ("seconds", "rate", "failed", "callers", "p99")},
    }


def _last_errors(slots: list[Slot], *, with_messages: bool) -> list[Document]:
    """A message may quote a caller's data, so it is given out only where the rows that differ are."""
    errors = [
        {
            "version": slot.version,
            "cause": cause,
            "age": max(0, time() - failure.time),
            "text": "\n".join(filter(None, [failure.message * with_messages, failure.origin])),
        }
        for slot in slots
        for cause, failure in slot.stats.last_failures.items()
    ]
    return sorted(errors, key=itemgetter("age"))[:_MAX_ERRORS]


def _signature_text(slot: Slot) -> str:
    description = slot.describe()
    parts = [
        "\n".join(
            [*(f"input   {spec}" for spec in each.inputs), *(f"output  {spec}" for spec in each.outputs)]
        )
        for each in (method.signature for method in description.methods)
    ]
    word = description.natural.verdict.word
    return "\n\n".join([*parts, f"Rows are {'not yet probed' if word == 'auto' else word}."])
