"""GraphPipe's protocol."""
