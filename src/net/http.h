/* A process's HTTP server: libmicrohttpd on the event loop, behind admission. Only GET and HEAD. */
#pragma once

#include "base/util.h"

struct http_request;

/* The handler responds now or later, with http_respond() or http_upgrade(). */
typedef void http_handler(struct http_request *request, const char *path);

/* The library is opened at the first connection, or by http_load_library(). */
int http_open(int listener, const char *allow, double keep_alive, http_handler *handler);
int http_load_library();

const char *http_get_header(const struct http_request *request, const char *name);

/* Suspends the connection until http_respond() is called for this request. */
void http_defer(struct http_request *request);
void http_respond(struct http_request *request, unsigned status, const char *type,
                  const char *body);

/* The only supported version, which a 426 response names. */
#define WEBSOCKET_VERSION "13"

struct http_upgrade {
    int fd;
    const char *buffered_data; /* received after the request; valid only during on_upgraded */
    size_t buffered_size;
    void *handle;
};

/* Switches to WebSocket. The library owns the socket, until http_upgrade_close(). */
void http_upgrade(struct http_request *request, const char *accept_key,
                  void (*on_upgraded)(const struct http_upgrade *));
void http_upgrade_close(void *handle);
