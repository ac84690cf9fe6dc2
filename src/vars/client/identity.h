/* Which trainer of which launch this process is. */
#pragma once

#include "base/util.h"

struct identity {
    int rank, rank_count; /* -1 and 0 for an observer */
    char label[128];      /* the same for all ranks of a launch; may be empty */
    bool is_label_unique; /* no other launch has it */
};

/* Takes a negative rank, a rank count of 0 and the label from the launcher's environment. */
int identity_read_environment(struct identity *identity);
