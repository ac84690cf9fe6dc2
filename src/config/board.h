/* The settings that put a server's sessions on a board. */
#pragma once

#include "base/util.h"
#include "config/raw_settings.h"

static inline bool has_board(const struct settings *settings)
{
    return settings->via || settings->ssh || settings->adb;
}

static inline bool is_board_setting(const char *name)
{
    return string_equal(name, "via") || string_equal(name, "ssh") || string_equal(name, "adb");
}

/* The host of --ssh or the serial number of --adb, or nullptr. */
const char *get_board_host(const struct settings *settings);
bool is_same_board(const struct settings *a, const struct settings *b);
int check_board(const struct settings *settings);
