"""The `sdfast` command."""
