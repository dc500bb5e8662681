"""Decodes bytes to pixels."""
