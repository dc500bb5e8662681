from stoker._transforms.ops import Views

__all__ = ["Views"]
