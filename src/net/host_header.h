/*
 * The guard against DNS rebinding: anyone can point a name of their own at this machine, and a web
 * page under that name could then read its HTTP responses.
 */
#pragma once

/*
 * Whether `authority` (HOST or HOST:PORT, or nullptr) is a numeric address, localhost, one of this
 * machine's names, `configured_host`, or in the comma-separated `allowed_names` (or nullptr).
 */
bool host_header_is_allowed(const char *authority, const char *configured_host,
                            const char *allowed_names);
