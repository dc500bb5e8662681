"""The ops, and the translation of the user's transforms into them."""
