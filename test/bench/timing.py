"""Times functions, and formats the results as tables."""

import os
import socket
import statistics
import time

MIB = 1 << 20


def measure_once(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_median(function, budget=1.0, min_count=5):
    """The median of back-to-back runs, after one warm-up run."""
    function()
    samples = []
    end = time.perf_counter() + budget
    while len(samples) < min_count or time.perf_counter() < end:
        samples.append(measure_once(function))
    return statistics.median(samples)


def format_value(value, unit="s"):
    if unit == "B":
        return f"{value / MIB:.1f} MiB"
    scale, name = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "us")
    return f"{value * scale:.3g} {name}"


def format_size(size):
    return format_value(size, "B") if size >= MIB else f"{size} B"


def format_ratio(ratio):
    return f"{ratio:.0f}x" if ratio >= 100 else f"{ratio:.3g}x"


def print_row(*cells, first=46, width=17):
    print(f"{cells[0]:<{first}}" + "".join(f"{cell:>{width}}" for cell in cells[1:]), flush=True)


def time_bare_socket(size):
    """One message of this size to another process on loopback, and one byte back."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if (pid := os.fork()) == 0:
            peer, buffer = listener.accept()[0], bytearray(size)
            while peer.recv_into(buffer, size, socket.MSG_WAITALL):
                peer.send(b"!")
            os._exit(0)
        with socket.create_connection(listener.getsockname()) as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            data = b"x" * size
            seconds = measure_median(lambda: (peer.sendall(data), peer.recv(1)), 0.5)
    os.waitpid(pid, 0)
    return seconds
