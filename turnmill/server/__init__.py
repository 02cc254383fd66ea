"""The web console and the HTTP API, both thin over `turnmill.api`."""
