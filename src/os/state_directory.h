/* The directories for files that must outlive a stack. */
#pragma once

/*
 * $XDG_STATE_HOME/rpcstack, or else ~/.local/state/rpcstack, as a new string. It is not created.
 * Fails if the user has no home directory.
 */
char *get_state_directory();
/* The same for $XDG_CACHE_HOME and ~/.cache. */
char *get_cache_directory();
