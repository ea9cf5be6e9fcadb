"""The server on Ray Serve, with a replica for each GPU. docs/serving.md has the ways to run it."""
