"""Samples that are parts of larger files or are remote: finding, checking and fetching them."""
