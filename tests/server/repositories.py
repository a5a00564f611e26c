"""For tests of what a server holds."""

import os
import threading
from contextlib import contextmanager
from functools import partial
from unittest import mock

from rowcall.server.repository.catalog import Catalog
from rowcall.server.repository.loader import Loader
from tests import serving
from tests.graphs import save, times


def put(path, factor):
    path.parent.mkdir(parents=True, exist_ok=True)
    return save(path.parent, times(factor), path.name)


def factor_of(client, route):
    response = client.ask(serving.post(serving.row(1), path=f"/v2/models/{route}/infer"))
    return serving.first_value(response) if response.status == 200 else response.status


def index(server):
    entries = server.connect().ask(serving.post(b"", path="/v2/repository/index")).json
    return {(entry["name"], entry["version"]): (entry["state"], entry["reason"]) for entry in entries}


def with_catalog(serve, arguments, config_file=None, poll_interval=10, **options):
    """`serve`, with the catalog's own options too."""
    catalog = partial(Catalog, config_file=config_file, poll_interval=poll_interval)
    with mock.patch.object(serving, "Catalog", catalog):
        return serve(arguments, **options)


@contextmanager
def held_load(monkeypatch, name):
    """A load of that model does not end before the block does. It gives an event for the load's start."""

    def open_model(own, source):
        if source.name == name:
            began.set()
            gate.wait()
        return real(own, source)

    began, gate, real = threading.Event(), threading.Event(), Loader._open
    monkeypatch.setattr(Loader, "_open", open_model)
    try:
        yield began
    finally:
        gate.set()


class Bucket:
    """A mock of S3 on loopback, with the bucket "models". While it `is_down`, it refuses every call."""

    is_down = False

    def __enter__(self):
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends
        from werkzeug.serving import WSGIRequestHandler, make_server

        def answer(environ, start):
            return start("403 Forbidden", []) and [] if self.is_down else app(environ, start)

        app, self._store = create_backend_app("s3"), s3_backends["123456789012"]["aws"]
        self._store.reset()  # moto keeps one store for the process
        self._store.create_bucket("models", "us-east-1")
        quiet = type("Quiet", (WSGIRequestHandler,), {"log": lambda *_: None})
        self._server = make_server("127.0.0.1", 0, answer, threaded=True, request_handler=quiet)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._store.reset()

    def uri(self, prefix):
        query = f"scheme=http&endpoint_override=127.0.0.1:{self._server.port}&region=us-east-1"
        return f"s3://test:hidden@models/{prefix}?{query}"

    def put(self, key, data, storage=None):
        self._store.put_object("models", key, data, storage)

    def delete(self, key):
        self._store.delete_object("models", key)

    def upload(self, folder, prefix):
        for path in filter(os.path.isfile, (folder / prefix).rglob("*")):
            self.put(path.relative_to(folder).as_posix(), path.read_bytes())
        return self.uri(prefix)
