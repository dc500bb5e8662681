"""The implementation of `stoker.ops`."""
