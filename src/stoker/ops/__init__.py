"""Native ops as frozen values. They know nothing of threads or files."""
