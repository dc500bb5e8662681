"""Recognises, from their code, small functions that many programs define in the same way."""

import builtins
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
_REGROUPERS = frozenset({"list", "tuple", "zip"})
# The kinds of instruction that pass values to functions and return the result, in any Python.
_PLUMBING = (
    *("LOAD_FAST", "STORE_FAST", "LOAD_GLOBAL", "LOAD_CONST", "BUILD_", "UNPACK_SEQUENCE"),
    *("CALL", "PRECALL", "KW_NAMES", "PUSH_NULL", "RESUME", "NOP", "RETURN_VALUE"),
)


def only_regroups(collate_fn: Any) -> bool:
    """Whether a function's code shows that it only regroups samples, as `tuple(zip(*batch))` does.

    The code may use only its argument and the built-in `list`, `tuple` and `zip`. Such a function
    is quick and draws no random numbers, so it needs no worker process.
    """
    if type(collate_fn) is not FunctionType:
        return collate_fn is list or collate_fn is tuple
    code, scope = collate_fn.__code__, collate_fn.__globals__
    if code.co_argcount != 1 or code.co_kwonlyargcount or not _REGROUPERS.issuperset(code.co_names):
        return False
    if any(scope.get(name, own := getattr(builtins, name)) is not own for name in code.co_names):
        return False
    return all(each.opname.startswith(_PLUMBING) for each in dis.get_instructions(code))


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
