"""A file for each format. Each has a `detect` and an `open`, which the registry calls."""
