from stoker._transforms.native import NativeGraph, Normalising, View

__all__ = ["NativeGraph", "Normalising", "View"]
