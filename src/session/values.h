/* Converts between a request's or reply's values, which hold handles, and the runtime's objects. */
#pragma once

#include "session/state.h"

enum argument_mode {
    ARGUMENTS_PLAIN,
    ARGUMENTS_UNALLOCATED_TENSORS, /* a descriptor needs no memory */
    ARGUMENTS_LAST_STREAMED,       /* see decode_sequence() */
};

/* Decodes the rest of the packet, and resolves its handles to borrowed objects and tensor views. */
int read_arguments(struct session *session, enum argument_mode mode, struct sequence *args);
/* Replies with one value, which may be a string or bytes but no other object. */
int reply_with_value(struct session *session, struct value value);
/* Replies with the result of a call, and gives a returned object a handle. */
int reply_with_result(struct session *session, struct value result, const struct sequence *args);

/* Passes the client's tensors in the form that the function takes. */
int call_with_arguments(struct function *function, const struct sequence *args,
                        struct value *result);
