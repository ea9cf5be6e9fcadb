"""The server on Ray Serve, with a replica for each GPU. docs/cluster.md has the ways to run it."""
