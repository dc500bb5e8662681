"""Decodes image files to pixels with Pillow, wherever the core's own decoder does not."""
