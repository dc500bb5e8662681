"""Files, on a disk or behind a URL. It knows nothing of what is in them."""
