"""Which samples come when: arithmetic that knows nothing of files, pixels or threads."""
