/* Encodes and receives the two messages that precede the link's frames. */
#include "board/link/agent_config.h"

#include "base/error.h"
#include "base/text.h"
#include "board/link/messages.h"
#include "protocol/raw_settings.h"

#include <stdio.h>

enum { LINK_VERSION = 2 };

static json_t *encode_bundle(const struct bundle *bundle)
{
    json_t *files = json_array();
    for (size_t i = 0; i < bundle->file_count; i++)
        json_array_append_new(files, json_pack("[os]", json_from_string(bundle->files[i].name),
                                               bundle->files[i].digest.text));
    return json_pack("[so]", bundle->digest.text, files);
}

static int decode_bundle(json_t *encoded, struct bundle *bundle)
{
    const char *name, *digest;
    json_t *files;
    if (json_unpack(encoded, "[so]", &digest, &files) < 0)
        return -1;
    snprintf(bundle->digest.text, sizeof bundle->digest.text, "%s", digest);
    bundle->file_count = MIN(json_array_size(files), BUNDLE_FILES_MAX);
    for (size_t i = 0; i < bundle->file_count; i++) {
        struct bundle_file *file = &bundle->files[i];
        if (json_unpack(json_array_get(files, i), "[ss]", &name, &digest) < 0)
            return -1;
        snprintf(file->name, sizeof file->name, "%s", name);
        snprintf(file->digest.text, sizeof file->digest.text, "%s", digest);
    }
    return 0;
}

void agent_config_encode(const char *environment, const struct agent_config *config,
                         struct buffer *bytes)
{
    json_t *bundles = json_array();
    for (size_t i = 0; i < config->bundle_count; i++)
        json_array_append_new(bundles, encode_bundle(&config->bundles[i]));
    link_pack_array(
        json_pack("[io]", LINK_VERSION, json_from_string(environment ? environment : "")), bytes);
    link_pack_array(json_pack("[oo]", raw_settings_encode(&config->settings), bundles), bytes);
}

static int read_exactly(int fd, void *data, size_t size)
{
    for (ssize_t bytes_read; size > 0; size -= (size_t)bytes_read, data = (char *)data + bytes_read)
        if ((bytes_read = read(fd, data, size)) <= 0)
            return fail("the host closed the link before it had sent the agent's configuration");
    return 0;
}

static json_t *receive_array(int fd)
{
    uint32_t size;
    if (read_exactly(fd, &size, sizeof size) < 0)
        return nullptr;
    if (size > MIB(16))
        return fail_null("the login command corrupts binary data: a message has size %u", size);
    AUTO_FREE char *data = check_allocation(malloc(size + 1));
    return read_exactly(fd, data, size) < 0 ? nullptr : link_unpack_array(data, size);
}

char *agent_config_receive_environment(int fd)
{
    json_auto_t *array = receive_array(fd);
    const char *environment;
    int version = 0;
    if (!array)
        return nullptr;
    if (json_unpack(array, "[is]", &version, &environment) < 0 || version != LINK_VERSION)
        return fail_null("the agent has link version %d, but the host has version %d; run `make "
                         "boards` again",
                         LINK_VERSION, version);
    return copy_string(environment);
}

int agent_config_receive(int fd, struct agent_config *config)
{
    json_auto_t *array = receive_array(fd);
    json_t *settings, *bundles;
    if (!array)
        return -1;
    if (json_unpack(array, "[oo]", &settings, &bundles) < 0)
        return fail("the agent's configuration is malformed");
    raw_settings_decode(settings, &config->settings);
    config->bundle_count = MIN(json_array_size(bundles), BUNDLES_MAX);
    for (size_t i = 0; i < config->bundle_count; i++)
        if (decode_bundle(json_array_get(bundles, i), &config->bundles[i]) < 0)
            return fail("runtime bundle %zu of the agent's configuration is malformed", i);
    return 0;
}
