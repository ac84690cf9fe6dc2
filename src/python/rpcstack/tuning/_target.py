"""Converts a device's description to a TVM target, and a target to what tile ranking needs."""

import json
import re
from typing import Any, NamedTuple

from ._tvm import get_target_triple, has_target_feature, tvm

_DEFAULT_CACHE_BYTES = {"l1d": 32 << 10, "l2": 512 << 10}


class Processor(NamedTuple):
    vector_bytes: int
    register_count: int
    l1_bytes: int
    l2_bytes: int
    core_count: int
    has_fma: bool


def _get_vector_unit(target: Any) -> tuple[int, int, bool]:
    """Returns the width in bytes, the register count, and whether it has fused multiply-add."""
    triple = get_target_triple(target)
    if triple.startswith(("aarch64", "arm64")):
        return 16, 32, True
    if triple.startswith(("arm", "thumb")):
        return (16 if has_target_feature(target, "neon") else 1), 16, True
    if triple.startswith("riscv"):
        has_vectors = has_target_feature(target, "v")
        return tvm.target.codegen.llvm_get_vector_width(target) // 8 if has_vectors else 1, 32, True
    if has_target_feature(target, "avx512f"):
        return 64, 32, True
    return (32 if has_target_feature(target, "avx") else 16), 16, has_target_feature(target, "fma")


def describe_processor(target: Any) -> Processor | None:
    """Returns None unless `target` is a CPU."""
    if target.kind.name != "llvm":
        return None
    # A target has no attribute for caches, so rpcstack.device_info writes them into `model`.
    sizes = re.findall(r"\b(l1d|l2)=([1-9]\d{0,11})\b", str(target.attrs.get("model", "")))
    caches = _DEFAULT_CACHE_BYTES | {name: int(size) for name, size in sizes}
    vector_bytes, register_count, has_fma = _get_vector_unit(target)
    core_count = max(int(target.attrs.get("num-cores", 1)), 1)
    return Processor(vector_bytes, register_count, caches["l1d"], caches["l2"], core_count, has_fma)


def create_target(description: str) -> Any:
    """Returns the target for a reply of the session function rpcstack.device_info."""
    return tvm.target.Target(json.loads(description))
