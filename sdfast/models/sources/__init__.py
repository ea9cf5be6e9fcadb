"""Where a model's files are: on disk, in the user's model folder, or on the hub."""
