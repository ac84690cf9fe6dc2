/* Passes a connection's request to its handler. */
#pragma once

#include "vars/server/handler.h"

/* Call it until the request stops waiting. It sets the connection's handler and payload. */
enum readiness prepare_request(struct connection *connection);
/* For a request that has waited past its deadline. Sets the error message. */
void expire_request(struct connection *connection);
/* Call it once the payload has been read. */
int execute_request(struct connection *connection);
