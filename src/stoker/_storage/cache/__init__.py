"""The cache folder, and the files that are kept in it."""
