from stoker._transforms.native import Draw, Op, Size

__all__ = ["Draw", "Op", "Size"]
