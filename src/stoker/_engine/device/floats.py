from stoker._transforms.floats import Patches

__all__ = ["Patches"]
