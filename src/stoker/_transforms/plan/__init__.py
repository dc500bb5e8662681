"""What to do to each sample: the user's transform, split into a native part and a Python rest."""
