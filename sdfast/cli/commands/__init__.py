"""One module for each subcommand, with a `register(app)` that `cli.main` finds."""
