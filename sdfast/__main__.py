"""`python -m sdfast`, the same as the `sdfast` command."""

from sdfast.cli.main import main

main()
