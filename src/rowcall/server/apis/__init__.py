"""One file for each HTTP API. A new route is a row in its API's `ROUTES`."""

from rowcall.server.apis import (
    graphpipe,
    health,
    monitoring,
    oip,
    openai,
    openapi,
    records,
    rerank,
    rollout,
    ui,
)

# The first route that matches a request is used.
_APIS = oip, records, openai, rerank, health, monitoring, rollout, ui, graphpipe
ROUTES = openapi.with_description([route for api in _APIS for route in api.ROUTES])
