/* Tensor transfers: directly to and from CPU memory, or through a staging buffer for a device. */
#pragma once

#include "session/tensor_view.h"

/* The bodies of CopyToRemote and CopyFromRemote. Only transfer_send() sends its own reply. */
int transfer_receive(struct session *session);
int transfer_send(struct session *session);
/* Between two tensors of equal size, on any devices. */
int transfer_among(const struct session *session, const struct tensor_view *source,
                   const struct tensor_view *target);

/* From a device other than the CPU. */
int transfer_to_host(const struct runtime *runtime, const DLTensor *descriptor, void *host,
                     size_t size);
/* Fills `size` bytes on any device, calling `produce` for each chunk, or once with `is_one_chunk`.
 */
int transfer_fill(const struct runtime *runtime, const DLTensor *descriptor, size_t size,
                  bool is_one_chunk, int (*produce)(void *chunk, size_t size, void *context),
                  void *context);
