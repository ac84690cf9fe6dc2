/*
 * Private directories for sessions. Each is locked by the process that made it, so an
 * unlocked one was left by a killed process.
 */
#pragma once

#include "base/util.h"

struct workdir {
    char *path; /* absolute; nullptr if there is none */
    int lock;
};

/* TMPDIR, or /tmp. */
const char *get_temp_directory();

/* `parent` is created if missing. nullptr means get_temp_directory(). */
int workdir_create(const char *parent, struct workdir *workdir);
/* Locks an existing directory of this user's. Fails if another process holds the lock. */
int workdir_claim(const char *path, struct workdir *workdir);
/* Whether it is empty, and has the path and the mode that it was created with. */
bool workdir_is_pristine(const struct workdir *workdir);
void workdir_remove(struct workdir *workdir);
/* Unlocks the directory without removing it. */
void workdir_release(struct workdir *workdir);
/* Removes this user's unlocked work directories. */
void workdir_sweep(const char *parent);

/* A short path, as a new string, to the file that `fd` refers to. */
char *get_descriptor_path(int fd);
/* Like mkdir -p. */
int make_directories(const char *path);
