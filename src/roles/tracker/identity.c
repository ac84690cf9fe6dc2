/* Derives a device's name, host and address from its server's messages. */
#include "roles/tracker/identity.h"

#include "base/text.h"

struct label make_label(const char *text)
{
    AUTO_FREE char *escaped = escape_text(text);
    size_t length = strnlen(escaped, HOST_MAX - 1);
    while (is_utf8_continuation(escaped[length]))
        length--;
    struct label label = {""};
    memcpy(label.text, escaped, length);
    return label;
}

static struct label format_server_address(const struct peer *server, const char *host, int port)
{
    return endpoint_format(
        host ? make_label(host).text : address_format_host(&server->address).text, port);
}

bool identify_from_report(const struct peer *server, const struct server_report *report,
                          struct identity *identity)
{
    const char *key = server->record.key ? skip_prefix(server->record.key, "server:") : nullptr;
    if (!key || !report->name || !report->id)
        return false;
    const char *board = report->board;
    bool is_local = peer_is_local(server);
    struct label host = address_format_host(&server->address);
    AUTO_FREE char *name =
        format_string("%.80s%s%.80s%s%s", report->name, board ? "@" : "", board ? board : "",
                      is_local ? "" : "@", is_local ? "" : host.text);
    *identity = (struct identity){
        .key = key,
        .name = make_label(name),
        /* A remote peer must not be able to have any machine but its own recovered. */
        .host = board ? make_label(is_local ? board : "") : host,
        .address = format_server_address(server, server->record.host, server->record.port),
        .id = report->id,
        .is_proxied = report->is_proxied,
    };
    return true;
}

struct identity identify_from_offer(const struct peer *server, const struct put_message *put)
{
    struct label address = format_server_address(server, put->host, put->port);
    return (struct identity){put->key, address, address_format_host(&server->address), address};
}
