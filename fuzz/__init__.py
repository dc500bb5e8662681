"""Fuzzing of stoker's own parsers. CONTRIBUTING.md says how to run it.

A target is a module with `seeds()`, which generates sound inputs, and `check(data)`, which raises
if stoker does wrong by any bytes and otherwise returns a word for what became of them. It may have
a `mutate(data, rng)` that knows the format.
"""

TARGETS = ("jpeg", "png", "indexes", "containers", "states")
