"""A small CIFAR dataset."""

import numpy as np
import writers as w
from support import noise

PIXELS = np.stack([noise(32, 32, seed) for seed in range(10)])
LABELS = [i % 3 for i in range(10)]


def write_cifar100(folder, binary=False):
    fine, coarse, data = list(range(10)), [i // 5 for i in range(10)], w.rows(PIXELS)
    names = {"fine_label_names": list("abcdefghij"), "coarse_label_names": ["x", "y"]}
    if binary:
        table = np.column_stack([coarse, fine, data]).astype(np.uint8)
        files = {f"{key}.txt": "\r\n".join(value).encode() for key, value in names.items()}
        return w.write_files(
            folder, files | {"train.bin": table.tobytes(), "test.bin": table[:2].tobytes()}
        )
    train = {"data": data, "fine_labels": fine, "coarse_labels": coarse}
    test = {key: value[:2] for key, value in train.items()}
    return w.write_files(folder, {"train": train, "test": test, "meta": names})
