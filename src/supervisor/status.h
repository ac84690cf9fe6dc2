/* The document that `status` prints and the web page shows. */
#pragma once

#include "supervisor/stack.h"

/* Returns a new document, from the latest reports. One older than `report_sequence` is flagged. */
json_t *status_create_document(struct stack *stack, int64_t report_sequence);
