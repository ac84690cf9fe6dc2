/* Compiles the CUDA source that a client without CUDA sends, as TVM's Python would. */
#pragma once

#include "runtime/object.h"

/*
 * `config` is the JSON with which tvm_tirx chooses options, or nullptr. `gpu_version` is a compute
 * capability such as "8.6". NVIDIA's wheels are sought beside `tvm_directory`.
 */
int nvrtc_compile(const char *source, const char *config, const char *gpu_version,
                  const char *tvm_directory, struct value *cubin);
