/* A message that decodes must survive an encode and decode round trip. */
#include "fuzz.h"

#include "protocol/message.h"

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
    json_auto_t *message = message_decode(data, size);
    if (!message)
        return 0;
    struct buffer bytes = {};
    message_frame(json_incref(message), &bytes);
    buffer_consume(&bytes, sizeof(uint32_t));
    json_auto_t *decoded = message_decode(buffer_data(&bytes), buffer_size(&bytes));
    if (!json_equal(message, decoded))
        abort();
    buffer_clear(&bytes);
    return 0;
}
