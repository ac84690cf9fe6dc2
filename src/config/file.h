/* Reads the configuration file. */
#pragma once

#include "config/raw_settings.h"
#include "config/roles.h"

struct section {
    enum role_id role;
    char *name;
    char *location; /* FILE:LINE, or nullptr for one that is only implied */
    struct raw_settings raw;
    struct section *next;
};

/* All zero is an empty one. */
struct config_file {
    struct raw_settings stack;
    struct section *sections;
};

/* `file` must be cleared even after a failure. `path` appears in error messages. */
int config_read(const char *path, struct config_file *file);
int config_parse(const char *path, const char *text, size_t size, struct config_file *file);
struct section *config_add_section(struct config_file *file, enum role_id role, const char *name);
void config_clear(struct config_file *file);

#define AUTO_CONFIG_FILE __attribute__((cleanup(config_clear))) struct config_file
