"""Runs a plan ahead of the consumer. It knows nothing of formats."""
