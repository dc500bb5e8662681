"""Recipes, and adapters for training frameworks."""
