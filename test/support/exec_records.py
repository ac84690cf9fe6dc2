"""An independent encoder of the archives that `rpcstack exec` transfers."""

import struct

DIRECTORY, FILE, LINK, DATA, END, ERROR = range(6)


def encode_record(kind, name=b"", data=b""):
    return struct.pack("<HHIIIq", kind, 0o755, len(name), len(data), 0, 0) + name + data


def encode_file(name=b""):
    return encode_record(FILE, name) + encode_record(DATA, data=b"new") + encode_record(END)


def encode_directory(name, *entries):
    return encode_record(DIRECTORY, name) + b"".join(entries) + encode_record(END)
