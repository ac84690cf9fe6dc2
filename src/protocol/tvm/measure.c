/* Encodes and validates the messages of measure.h. */
#include "protocol/tvm/measure.h"

#include "base/error.h"

#include <math.h>

static_assert(MEASURE_REQUEST_SIZE == 80 && MEASURE_HOST_SIZE == 172, "these are wire formats");

/* The summary and then the message follow. */
struct reply_header {
    double seconds;
    uint32_t outcome, sample_count, summary_size;
    uint16_t is_disturbed, is_isolated;
};

static bool is_duration(double seconds)
{
    return isfinite(seconds) && seconds >= 0;
}

void measure_encode_request(const struct measure_request *request,
                            char bytes[static MEASURE_REQUEST_SIZE])
{
    memcpy(bytes, request, sizeof *request);
}

int measure_decode_request(const void *bytes, size_t size, struct measure_request *request)
{
    if (size != sizeof *request)
        return fail("the measurement request has %zu bytes, expected %zu", size, sizeof *request);
    const uint8_t *raw = bytes;
    memcpy(request, bytes, size);
    request->flushes_cache = raw[offsetof(struct measure_request, flushes_cache)];
    request->needs_fresh_process = raw[offsetof(struct measure_request, needs_fresh_process)];
    request->module_suffix[sizeof request->module_suffix - 1] = '\0';
    if (request->mode > MEASURE_TIME || strchr(request->module_suffix, '/') ||
        !is_duration(request->timeout_seconds) || !is_duration(request->best_seconds) ||
        !is_duration(request->expected_seconds) || !is_duration(request->min_sample_seconds))
        return fail("the measurement request has an invalid mode, module suffix or duration");
    return 0;
}

size_t measure_encode_reply(const struct measure_reply *reply,
                            char bytes[static MEASURE_REPLY_SIZE_MAX])
{
    struct reply_header header = {.seconds = reply->seconds,
                                  .outcome = reply->outcome,
                                  .sample_count = reply->sample_count,
                                  .summary_size = MIN(reply->summary_size, sizeof reply->summary),
                                  .is_disturbed = reply->is_disturbed,
                                  .is_isolated = reply->is_isolated};
    size_t message_size = strnlen(reply->message, sizeof reply->message - 1);
    memcpy(bytes, &header, sizeof header);
    memcpy(bytes + sizeof header, reply->summary, header.summary_size);
    memcpy(bytes + sizeof header + header.summary_size, reply->message, message_size);
    return sizeof header + header.summary_size + message_size;
}

int measure_decode_reply(const void *bytes, size_t size, struct measure_reply *reply)
{
    struct reply_header header;
    if (size < sizeof header)
        return fail("the measurement reply has only %zu bytes", size);
    memcpy(&header, bytes, sizeof header);
    const char *body = (const char *)bytes + sizeof header;
    size_t body_size = size - sizeof header;
    if (header.outcome >= MEASURE_OUTCOME_COUNT || !is_duration(header.seconds) ||
        header.summary_size > MIN(body_size, sizeof reply->summary) ||
        body_size - header.summary_size >= sizeof reply->message)
        return fail("the measurement reply has an invalid outcome, time or size");
    *reply = (struct measure_reply){.outcome = header.outcome,
                                    .seconds = header.seconds,
                                    .sample_count = header.sample_count,
                                    .is_disturbed = header.is_disturbed,
                                    .is_isolated = header.is_isolated,
                                    .summary_size = header.summary_size};
    memcpy(reply->summary, body, header.summary_size);
    memcpy(reply->message, body + header.summary_size, body_size - header.summary_size);
    return 0;
}

void measure_encode_host(const struct measure_host *host, char bytes[static MEASURE_HOST_SIZE])
{
    memcpy(bytes, host, sizeof *host);
}

int measure_decode_host(const void *bytes, size_t size, struct measure_host *host)
{
    if (size != sizeof *host)
        return fail("the host description has %zu bytes, expected %zu", size, sizeof *host);
    memcpy(host, bytes, size);
    host->boot_id[sizeof host->boot_id - 1] = '\0';
    return 0;
}
