"""librpcstack, loaded once for all modules."""

import ctypes

from ._program import Error, find_native_file

library = ctypes.CDLL(find_native_file("librpcstack.so") or "librpcstack.so.0")
library.rpcstack_error.restype = ctypes.c_char_p


def encode(text: str) -> bytes:
    if "\0" in text:
        raise Error(f"{text!r} contains a NUL character")
    return text.encode(errors="surrogateescape")
