"""Compiles a model's bytecode and weights, and links them with its kernels' objects."""

import importlib.resources
import io
import os
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ziglang

from .._program import Error
from ..tuning._tvm import get_target_triple, tvm, write_module_objects
from ._kernels import FusedModel
from ._runtime import GLIBC_MINOR_VERSION
from ._source import Source

relax = tvm.relax
EXAMPLE_FILES = ["run_model", "run_model.c", "model_info.h"]


def compile_bytecode(model: FusedModel, target: Any) -> Any:
    """Returns a VM executable that looks up each kernel by its name."""
    pipeline = relax.backend.cpu_generic.pipeline
    passes = [*pipeline.dataflow_lower_passes(target)[1:], *pipeline.finalize_passes(target)]
    with target:
        module = tvm.transform.Sequential(passes)(model.module)
    for kernel in model.kernels:
        for variable in kernel.global_variables:
            module[module.get_global_var(variable.name_hint)] = relax.ExternFunc(kernel.name)
    return relax.build(module, target, relax_pipeline=None).mod


class Linker:
    """Writes into `output_directory`, and keeps its objects in `scratch_directory`."""

    def __init__(self, target: Any, output_directory: Path, scratch_directory: Path) -> None:
        self._target, self._output_directory = target, output_directory
        self._scratch_directory = scratch_directory
        self._objects: list[Path] = []

    def add_executable(self, executable: Any) -> None:
        self._objects += write_module_objects(executable, self._target, self._scratch_directory)

    def _run_zig(self, command: str, *arguments: object) -> None:
        """`zig cc` would first compile its runtime libraries, which takes over ten seconds."""
        architecture = get_target_triple(self._target).split("-")[0]
        flags = ["-target", f"{architecture}-linux-gnu.2.{GLIBC_MINOR_VERSION}", "-lc"]
        flags += ["-OReleaseFast", "-fno-compiler-rt", "-fno-ubsan-rt", "-fallow-shlib-undefined"]
        cache = str(self._scratch_directory / "zig")
        result = subprocess.run(
            [Path(ziglang.__file__).with_name("zig"), command, *flags, *map(str, arguments)],
            cwd=self._output_directory,
            env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache},
            capture_output=True,
            text=True,
            start_new_session=True,  # Ctrl-C ends only the tuning
        )
        if result.returncode != 0:
            raise Error(f"zig {command} failed: {result.stderr.strip()}")

    def _extract_objects(self, archives: Mapping[str, bytes]) -> list[Path]:
        paths = []
        for name, archive in archives.items():
            with tarfile.open(fileobj=io.BytesIO(archive)) as members:
                for member in members:
                    file = members.extractfile(member)
                    assert file
                    paths.append(self._scratch_directory / f"{name}_{member.name}")
                    paths[-1].write_bytes(file.read())
        return [*paths, *self._objects]

    def write_library(self, archives: Mapping[str, bytes]) -> None:
        objects = self._extract_objects(archives)
        self._run_zig("build-lib", "-dynamic", "-fno-soname", "-femit-bin=model.so", *objects)

    def write_archive(self, archives: Mapping[str, bytes]) -> None:
        with tarfile.open(self._output_directory / "model.tar", "w") as archive:
            for path in self._extract_objects(archives):
                archive.add(path, path.name)

    def write_example(self, source: Source) -> None:
        lines = ["/* The inputs and outputs of model.so. report.json has their names. */"]
        lines += ["#include <dlpack/dlpack.h>", ""]
        lines += [f'#define THREAD_COUNT "{int(self._target.attrs["num-cores"])}"']
        is_tuple = isinstance(source.module["main"].ret_ty, relax.TupleType)
        lines += [
            f"enum {{ INPUT_COUNT = {len(source.inputs)}, "
            f"OUTPUT_COUNT = {len(source.expected_outputs)}, IS_TUPLE = {int(is_tuple)} }};",
            "static DLTensor model_inputs[INPUT_COUNT + 1] = {",
        ]
        for array in source.inputs.values():
            dtype, shape = tvm.DataType(str(array.dtype)), ", ".join(map(str, array.shape or [1]))
            lines += [
                f"    {{.device = {{kDLCPU, 0}}, .dtype = {{{dtype.type_code}, {dtype.bits}, 1}}, "
                f"/* {array.dtype} */",
                f"     .ndim = {array.ndim}, .shape = (int64_t[]){{{shape}}}}},",
            ]
        (self._output_directory / "model_info.h").write_text("\n".join([*lines, "};", ""]))
        example = importlib.resources.files(__package__) / "run_model.c"
        (self._output_directory / "run_model.c").write_bytes(example.read_bytes())
        flags = ["-fstrip", "-Iinclude", "-L.", "-ltvm_ffi", "-rpath", "$ORIGIN"]
        self._run_zig("build-exe", *flags, "-fno-each-lib-rpath", "run_model.c")
