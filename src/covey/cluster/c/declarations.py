"""The header as cffi reads it, so that its types and constants are written down once."""

import re
from typing import Any, TypeAlias

from covey.cluster.c.build import HEADER
from covey.utils.extras import import_extra

Pointer: TypeAlias = Any

# cffi has no preprocessor, but it does take a #define of a number.
_DIRECTIVES = re.compile(r"^#ifdef __cplusplus.*?^#endif|^#(?!define \w+ \d)[^\n]*", re.DOTALL | re.MULTILINE)

ffi = import_extra("cffi", "c").FFI()
ffi.cdef(_DIRECTIVES.sub("", HEADER.read_text()))
lib = ffi.dlopen(None)


def address_of(pointer: Pointer) -> int:
    return int(ffi.cast("uintptr_t", pointer))
