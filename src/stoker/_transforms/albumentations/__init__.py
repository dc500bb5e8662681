"""Runs an albumentations pipeline as one step of a transform, without importing the package."""
