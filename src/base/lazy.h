/*
 * Libraries that are opened when a role first needs them, so that other roles do not load them.
 *
 *     #define FUNCTIONS(X) X(one) X(other)
 *     LAZY_LIBRARY(foo, "libfoo.so.1", FUNCTIONS)
 *
 * defines foo_open(), after which foo.one(...) has the type that the library's header declares.
 */
#pragma once

#include "base/util.h"

int lazy_open(const char *soname, const char *const names[], void **functions, size_t count);

#define LAZY_MEMBER(name) typeof(name) *(name);
#define LAZY_NAME(name) #name,

#define LAZY_LIBRARY(library, soname, FUNCTIONS)                                                   \
    static struct {                                                                                \
        FUNCTIONS(LAZY_MEMBER)                                                                     \
    }(library);                                                                                    \
    static int library##_open()                                                                    \
    {                                                                                              \
        static const char *const names[] = {FUNCTIONS(LAZY_NAME)};                                 \
        return lazy_open(soname, names, (void **)&(library), COUNT(names));                        \
    }
