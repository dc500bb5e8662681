"""Reads files on a disk or behind a URL, whatever they hold, and keeps the cache folder."""
