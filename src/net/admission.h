/* Access control for every listener. A session is code execution, so the default is to deny. */
#pragma once

#include "net/address.h"

struct admission {
    struct rule *rules;
    size_t count;
};

/* Parses a list of networks, `private`, `user:NAME` and `group:NAME`. */
int admission_parse(const char *list, struct admission *admission);
/* The same, or with a nullptr list the default for a listener at this address. */
int admission_init(const char *list, const union address *bound, struct admission *admission);
void admission_clear(struct admission *admission);

/* Fails with an error that names the peer and the --allow value that would admit it. */
int admission_check(const struct admission *admission, int connection);
