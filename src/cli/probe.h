/* The operations that `doctor` tries in a session. Each transfers the same pattern of bytes. */
#pragma once

#include "client/session/session_client.h"

int probe_upload(struct session_client *client);
int probe_download(struct session_client *client);
int probe_copy_tensor(struct session_client *client);
/* Loads and calls the kernel that rpcstack's servers supply. With others, *has_run stays false. */
int probe_run_kernel(struct session_client *client, bool *has_run);
