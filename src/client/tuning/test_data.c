/* What the reference of rpcstack.tuning cannot do with NumPy. */
#include "session/measure/test_data.h"

#include <math.h>
#include <rpcstack/error.h>

/* Generates a device's inputs. `spec` is a data_spec and `dtype` a DLDataType, at any alignment. */
RPCSTACK_API void rpcstack_tuning_generate_data(const void *spec, const void *dtype,
                                                size_t element_count, void *elements);
RPCSTACK_API void rpcstack_tuning_apply_erf(size_t count, double *values);

void rpcstack_tuning_generate_data(const void *spec, const void *dtype, size_t element_count,
                                   void *elements)
{
    struct data_spec aligned_spec;
    struct layout layout = {.element_count = element_count};
    memcpy(&aligned_spec, spec, sizeof aligned_spec);
    memcpy(&layout.type, dtype, sizeof layout.type);
    generate_test_data(&aligned_spec, &layout, elements);
}

void rpcstack_tuning_apply_erf(size_t count, double *values)
{
    for (size_t i = 0; i < count; i++)
        values[i] = erf(values[i]);
}
