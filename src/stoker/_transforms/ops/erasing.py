from stoker._transforms.ops import RandomErasing

__all__ = ["RandomErasing"]
