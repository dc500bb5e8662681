"""Makes batches in the C++ core, from sources whose files or pixels it can read."""
