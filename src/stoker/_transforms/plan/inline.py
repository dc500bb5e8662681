from stoker._transforms.plan.native_run import NativeIfPil

__all__ = ["NativeIfPil"]
