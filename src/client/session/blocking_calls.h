/*
 * Synchronous operations on a session. A result is valid until the next one. A failure while
 * waiting, other than ERROR_REMOTE_EXCEPTION, closes the connection.
 */
#pragma once

#include "client/session/session_client.h"

/* Returns once the session is ready. The client must be closed even if this fails. */
int session_client_connect(struct session_client *client, const struct endpoint *server,
                           const struct session_options *options);

/* For a request that session_client.h has queued. */
int session_client_wait_for_reply(struct session_client *client, struct session_reply *reply);
/* Queues a FreeHandle or a FreeData, which is sent with the next request. */
int session_client_defer_free(struct session_client *client, enum packet_code code,
                              const struct value *arguments, int count);

/* Sets *function to 0 if the server has no global function of that name. */
int session_client_find_function(struct session_client *client, const char *name,
                                 uint64_t *function);
int session_client_call(struct session_client *client, uint64_t function,
                        const struct value *arguments, int count, struct value *result);
int session_client_call_global(struct session_client *client, const char *name,
                               const struct value *arguments, int count, struct value *result);

/* Speeds up small calls if the server is on this host. Requests must then not be pipelined. */
int session_client_offer_mailboxes(struct session_client *client);

int session_client_upload(struct session_client *client, const char *file_name,
                          struct span contents);
/* Uploads the module as `file_name`, whose suffix tells the server its format. */
int session_client_load_module(struct session_client *client, const char *file_name,
                               struct span contents, uint64_t *module);
/* Sets *function to 0 if the module has no function of that name. */
int session_client_find_module_function(struct session_client *client, uint64_t module,
                                        const char *name, uint64_t *function);

/* Allocates memory for tensor->descriptor, and sets tensor->handle. */
int session_client_allocate_tensor(struct session_client *client, struct remote_tensor *tensor);
int session_client_write_tensor(struct session_client *client, const struct remote_tensor *tensor,
                                struct span contents);
int session_client_read_tensor(struct session_client *client, const struct remote_tensor *tensor,
                               void *data, size_t size);
