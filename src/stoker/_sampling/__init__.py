"""Which samples come when, and on which rank. It knows nothing of files, pixels or workers."""
