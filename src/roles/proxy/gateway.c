/* Accepts WebSocket connections at /ws, and bridges each to the proxy's TCP port. */
#include "base/error.h"
#include "base/lazy.h"
#include "base/log.h"
#include "base/strings.h"
#include "net/host_header.h"
#include "net/http.h"
#include "roles/proxy/bridge.h"
#include "roles/proxy/proxy.h"
#include "roles/role.h"

#include <nettle/base64.h>
#include <nettle/sha1.h>

#define FUNCTIONS(X)                                                                               \
    X(nettle_sha1_init)                                                                            \
    X(nettle_sha1_update)                                                                          \
    X(nettle_sha1_digest)                                                                          \
    X(nettle_base64_encode_raw)
LAZY_LIBRARY(nettle, "libnettle.so.8", FUNCTIONS)

static const struct settings *settings;
static struct endpoint proxy_address;

/* Any page that the user visits can open a WebSocket to this host, and would be admitted as that
 * user. */
static bool is_origin_allowed(const struct http_request *request)
{
    const char *origin = http_get_header(request, "Origin"),
               *host = http_get_header(request, "Host");
    if (!origin)
        return true; /* not a browser */
    AUTO_STRINGS allowed = split_string(settings->allow_origin, ", ");
    for (size_t i = 0; i < allowed.count; i++)
        if (strcasecmp(origin, allowed.items[i]) == 0)
            return true;
    const char *authority = skip_prefix(origin, "http://");
    return authority && host && string_equal(authority, host) &&
           host_header_is_allowed(host, settings->host.host, nullptr);
}

static void on_upgraded(const struct http_upgrade *upgrade)
{
    bridge_start(upgrade, &proxy_address);
}

static void accept_upgrade(struct http_request *request, const char *key)
{
    AUTO_FREE char *key_with_guid =
        format_string("%s258EAFA5-E914-47DA-95CA-C5AB0DC85B11", key); /* RFC 6455 */
    struct sha1_ctx sha1;
    uint8_t digest[SHA1_DIGEST_SIZE];
    char accept_key[BASE64_ENCODE_RAW_LENGTH(SHA1_DIGEST_SIZE) + 1] = "";
    nettle.sha1_init(&sha1);
    nettle.sha1_update(&sha1, strlen(key_with_guid), (const uint8_t *)key_with_guid);
    nettle.sha1_digest(&sha1, sizeof digest, digest);
    nettle.base64_encode_raw(accept_key, sizeof digest, digest);
    http_upgrade(request, accept_key, on_upgraded);
}

static void on_request(struct http_request *request, const char *path)
{
    const char *key = http_get_header(request, "Sec-WebSocket-Key");
    const char *version = http_get_header(request, "Sec-WebSocket-Version");
    const char *protocol = http_get_header(request, "Upgrade");
    if (!string_equal(path, "/ws")) {
        http_respond(request, 404, "text/plain", "This proxy serves only the WebSocket /ws.\n");
    } else if (!key || !protocol || strcasecmp(protocol, "websocket") != 0) {
        http_respond(request, 400, "text/plain", "/ws requires a WebSocket upgrade.\n");
    } else if (!version || !string_equal(version, WEBSOCKET_VERSION)) {
        http_respond(request, 426, "text/plain",
                     "Sec-WebSocket-Version must be " WEBSOCKET_VERSION ".\n");
    } else if (!is_origin_allowed(request)) {
        log_warning("refused a web page; --allow-origin %s would admit it",
                    http_get_header(request, "Origin"));
        http_respond(request, 403, "text/plain", "This origin is not in --allow-origin.\n");
    } else if (nettle_open() < 0 || bridge_load_library() < 0) {
        log_error("%s", get_error_message());
        http_respond(request, 500, "text/plain", get_error_message());
    } else {
        accept_upgrade(request, key);
    }
}

static int start_gateway(const struct setup *setup, int listener)
{
    settings = &setup->settings;
    proxy_address = setup->proxy;
    if (http_open(listener, settings->allow, settings->keep_alive, on_request) < 0)
        return -1;
    role_report_ready();
    return 0;
}

static int gateway_main(int channel)
{
    static const struct role role = {.has_many_connections = true, .start = start_gateway};
    return role_run(&role, channel);
}

const struct entry gateway_entry = {"gateway", gateway_main};
