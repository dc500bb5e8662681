"""Runs a plan ahead of the consumer, on threads or in processes. It knows nothing of formats."""
