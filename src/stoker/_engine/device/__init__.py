"""Hands batches over to a device, and does the float work there."""
