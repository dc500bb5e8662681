"""Errors, random numbers, limits and field types, which every other package uses."""
