"""Trees in which each image has a file of its own for its mask, its boxes or a second image."""
