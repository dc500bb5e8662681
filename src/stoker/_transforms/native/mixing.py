from stoker._transforms.native import Mix

__all__ = ["Mix"]
