"""Recognises the pickle of one image and a label, which is too plain to do harm."""

import re

_MAX_TAIL = 400


def _counted(width: int) -> bytes:
    """A short length in that many bytes, and then that many more."""
    lengths = (re.escape(n.to_bytes(width, "little")) + b".{%d}" % n for n in range(32))
    return b"(?:%s)" % b"|".join(lengths)


# Opcodes with their arguments. None states a large length or place in the memo, or makes a dict.
_STEP = b"(?:%s)" % b"|".join(
    [
        rb"[(\])NRabet\x85-\x89\x93\x94]|[Kq].|M..|J.{4}|G.{8}|c[\w.]+\n\w+\n",
        rb"[C\x8c]" + _counted(1),
        b"X" + _counted(4),
        rb"\x96" + _counted(8),
    ]
)
_FRAME = rb"(?:\x95(?P<frame>.{8}))?"
_HEAD = re.compile(rb"\x80.%s%s{0,8}(?P<image>B(?P<size>.{4}))" % (_FRAME, _STEP), re.DOTALL)
# Each "h" uses a part again, and so may double the whole.
_TAIL = re.compile(rb"%s%s*(?:h.%s*){0,4}\." % (_FRAME, _STEP, _STEP), re.DOTALL)


def is_plain_pair(data: bytes) -> bool:
    if (head := _HEAD.match(data)) is None:
        return False
    end = head.end() + int.from_bytes(head["size"], "little")
    if not 0 < len(data) - end <= _MAX_TAIL or (tail := _TAIL.fullmatch(data, end)) is None:
        return False
    # After a frame that ends inside an opcode, pickle would read other opcodes than these.
    ends = (None, head.start("image"), len(data))
    return _frame_end(head) in ends and _frame_end(tail) in ends


def _frame_end(part: re.Match[bytes]) -> int | None:
    return part.end("frame") + int.from_bytes(part["frame"], "little") if part["frame"] else None
