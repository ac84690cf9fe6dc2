/* Runs the system's compiler to make a shared library from a .o or a .tar. */
#pragma once

/* Returns the library's path, in `output_directory`, as a new string. */
char *compile_library(const char *path, const char *output_directory);
