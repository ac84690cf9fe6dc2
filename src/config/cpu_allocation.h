/* Divides each machine's CPUs among the server slots that run on it. */
#pragma once

#include "config/spec.h"

/* Replaces each server's `cpus` with its own share. Fails if a list has fewer CPUs than slots. */
int allocate_cpus(struct child_spec *specs);

/* Whether two servers, of one plan or of two, would run on one CPU that either has to itself. */
bool specs_contend_for_cpus(const struct child_spec *a, const struct child_spec *b);
