/* What the headers of librpcstack share. */
#ifndef RPCSTACK_ERROR_H
#define RPCSTACK_ERROR_H

#ifdef __cplusplus
extern "C" {
#endif

#define RPCSTACK_API __attribute__((visibility("default")))

/* The error message of this thread's last failed call. It is valid until the thread's next call. */
RPCSTACK_API const char *rpcstack_error(void);

#ifdef __cplusplus
}
#endif
#endif
