/* The service manager's protocols. Without one, these do nothing. */
#pragma once

/*
 * Starts the watchdog's keep-alive messages, and hides systemd's variables from children. Returns
 * the listener of a socket unit, or -1.
 */
int systemd_open();
void systemd_notify(const char *state);
