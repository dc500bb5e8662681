"""Runs a plan ahead of the consumer, on threads, in processes or on Ray. It knows no formats."""
