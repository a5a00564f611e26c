"""One file for each HTTP API. A new route is a row in its API's `ROUTES`."""

from rowcall.server.apis import graphpipe, health, monitoring, oip, openai, ui

# The first route that matches a request is used.
ROUTES = [*oip.ROUTES, *openai.ROUTES, *health.ROUTES, *monitoring.ROUTES, *ui.ROUTES, *graphpipe.ROUTES]
