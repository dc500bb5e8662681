"""A tensor as plain memory."""

import numpy as np
import torch
from numpy.typing import NDArray


def bytes_of(dense: torch.Tensor) -> NDArray[np.uint8]:
    """A view in the order of its memory. One of under two items may have any strides at all."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
