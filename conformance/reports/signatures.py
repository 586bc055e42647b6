"""Decides which failure signatures, which are normalized error messages, describe the same failure."""

import re
from functools import lru_cache

_COMPILER_ERROR = re.compile(r".*(?:Error while parsing WGSL: .*?error|WGSL does not compile): …?[^-…]*")
_OPERATOR_PREFIX = re.compile(r"^([A-Z]\w*): ")
_TRAILING_NAME = re.compile(r"(?<=\w): [A-Z]\w*$")
_PROGRAM_NAME = re.compile(r"\bProgram \w+")  # JSEP names a shader after its operator
_MAX_KEY_LENGTH = 120  # a signature is truncated, at a position that depends on its prefix


@lru_cache(maxsize=4096)
def get_signature_key(signature: str) -> str:
    """Removes what varies among the cases of one bug: the failing node's op type, a rejected name, shader code."""
    if match := _COMPILER_ERROR.match(signature):
        signature = match[0]
    signature = _PROGRAM_NAME.sub("Program", signature)
    return _TRAILING_NAME.sub("", _OPERATOR_PREFIX.sub("", signature))[:_MAX_KEY_LENGTH]


def get_raising_op_type(signature: str) -> str | None:
    """Returns the op type of the kernel that raised the error, if the message names it."""
    return match[1] if (match := _OPERATOR_PREFIX.match(signature)) else None


def is_compiler_error(signature: str) -> bool:
    """Unrelated bugs in one operator's shaders can have the same compiler message."""
    return _COMPILER_ERROR.match(signature) is not None
