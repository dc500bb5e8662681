"""Recognises the user's functions that do nothing but call `convert("RGB")` on their image."""

import dis
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from stoker._transforms.plan.settings import is_plain

# Without instructions of these kinds, a function can reach nothing but its argument.
_REACHING_OUT = ("GLOBAL", "DEREF", "IMPORT", "STORE_ATTR", "DELETE", "YIELD", "BACKWARD")
_CONSTANTS = (None, "RGB", ("mode",))


def only_converts_to_rgb(step: Any) -> bool:
    """Whether a step's code shows that it returns its image in RGB, and has no other effect.

    The code may use only its argument, the names `convert` and `mode`, and the text "RGB".
    """
    function = step.lambd if is_plain(step, v1.Lambda, v2.Lambda) else step
    is_method = type(function) is not FunctionType
    function = type(function).__call__ if is_method and callable(function) else function
    if type(function) is not FunctionType or not _is_confined(function.__code__, is_method):
        return False
    try:
        results = [step(Image.new(mode, (1, 1))) for mode in ("L", "RGB")]
    except Exception:  # It fails in the same way on the user's images.
        return False
    return all(isinstance(result, Image.Image) and result.mode == "RGB" for result in results)


@lru_cache(maxsize=256)
def _is_confined(code: CodeType, is_method: bool) -> bool:
    if set(code.co_names) - {"mode"} != {"convert"} or code.co_kwonlyargcount:
        return False
    if code.co_argcount != 1 + is_method:
        return False
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if any(kind in name for kind in _REACHING_OUT):
            return False
        if "CONST" in name and value not in _CONSTANTS:
            return False
        variables = value if isinstance(value, tuple) else (value,)
        if is_method and "FAST" in name and code.co_varnames[0] in variables:
            return False
    return True
