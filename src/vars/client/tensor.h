/* Converts between a caller's variables and the protocol's messages. */
#pragma once

#include "vars/client/handle.h"

/* Validates the tensor, and sets the request's dtype and shape. Its data may be nullptr. */
int describe_tensor(const DLTensor *tensor, struct request *request, struct iovec *contents);
/* Validates the variable's offsets, which the request then borrows. */
int describe_offsets(const rpcstack_var *variable, struct request *request);

/* Moves a reply's offsets into the handle, which retains the latest for each name. */
int retain_offsets(rpcstack_vars *vars, const char *name, struct sequence_offsets *offsets,
                   rpcstack_var *variable);
void free_retained_offsets(rpcstack_vars *vars);
