// Kernels for tvm-ffi's C++ builder, with each kind of parameter that its guide shows.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

namespace ffi = tvm::ffi;

static void scale(ffi::TensorView x, ffi::TensorView y, double factor)
{
    if (x.ndim() != 2)
        TVM_FFI_THROW(ValueError) << "x must be a matrix";
    const float *source = static_cast<const float *>(x.data_ptr());
    float *target = static_cast<float *>(y.data_ptr());
    for (int64_t i = 0; i < x.size(0); i++)
        for (int64_t j = 0; j < x.size(1); j++)
            target[i * y.stride(0) + j * y.stride(1)] =
                source[i * x.stride(0) + j * x.stride(1)] * static_cast<float>(factor);
}

static ffi::Tensor negate(ffi::TensorView x)
{
    auto y = ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
    scale(x, y, -1);
    return y;
}

static ffi::Function retain(ffi::Tensor x)
{
    return ffi::Function::FromTyped([x] { return x; });
}

static ffi::String greet(ffi::String name)
{
    return "hello, " + name;
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, scale);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(negate, negate);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(retain, retain);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(greet, greet);
