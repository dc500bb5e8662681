"""Changes to JSON and pickles that leave them well formed."""

import numpy as np

_ODD = [None, True, 0, -1, 1, 3, 1 << 31, 1 << 62, 1 << 63, 10**400, 0.5, 1e300, float("nan")]
_ODD += ["", "1", "x", "\0", "\ud800", "²", [], [[]], [0], [1, 2], [None] * 4, {}, {"x": 1}]


def changed(value, rng):
    """With one part, at any depth, replaced, dropped or doubled."""
    if isinstance(value, np.ndarray) and rng.random() < 0.8:
        others = [value.T, value[:0], value[..., :0], value.ravel(), value[None], value[1:]]
        return rng.choice([*others, value.tolist(), value.astype(rng.choice("fOS?q"))])
    if not isinstance(value, dict | list | tuple) or not value or rng.random() < 0.08:
        near = [value + 1, value - 1, value * 1000] if isinstance(value, int) else []
        return rng.choice(_ODD + near * 3)
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    key, item = items[at := rng.randrange(len(items))]
    items[at : at + 1] = rng.choice([[], [(key, item)] * 2, *[[(key, changed(item, rng))]] * 12])
    return dict(items) if isinstance(value, dict) else type(value)(item for _, item in items)
