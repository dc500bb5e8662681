"""Writes packed datasets. sources/formats/packed.py reads them."""
