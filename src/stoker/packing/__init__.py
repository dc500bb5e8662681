"""Writes packed data sets. sources/formats/packed.py reads them."""
