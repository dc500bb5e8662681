"""The built-in formats. Each has a `detect` and an `open`, which `stoker.open` calls."""
