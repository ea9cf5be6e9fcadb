"""Reading and writing users' files that are not pictures."""
