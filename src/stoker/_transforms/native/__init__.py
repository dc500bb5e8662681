"""The core's ops as frozen values. They know nothing of torchvision, threads or files.

csrc/bindings/ops.cpp reads each by its class name and its fields in order.
"""
