"""For tests of what a server holds."""

from functools import partial
from unittest import mock

from rowcall.server.repository.catalog import Catalog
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


def with_catalog(serve, arguments, config_file=None, **options):
    """`serve`, with the catalog's own options too."""
    catalog = partial(Catalog, config_file=config_file)
    with mock.patch.object(serving, "Catalog", catalog):
        return serve(arguments, **options)
