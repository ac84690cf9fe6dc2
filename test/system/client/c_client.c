/* Checks what the Python client cannot reach. The arguments are a tracker's port, and faults.so. */
#include <rpcstack/session.h>

#include <assert.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define ASSERT_FAILS(condition, text) assert((condition) && strstr(rpcstack_error(), text))

static const DLDevice cpu = {kDLCPU, 0};
static volatile sig_atomic_t is_signaled;

static void record_signal(int)
{
    is_signaled = true;
}

static int is_interrupted(void *)
{
    return is_signaled;
}

static rpcstack_object *get_function(rpcstack_session *session, rpcstack_object *module,
                                     const char *name)
{
    rpcstack_object *function;
    assert(rpcstack_session_find_function(session, module, name, &function) == 1);
    return function;
}

static void check_arrays(rpcstack_session *session)
{
    char data[] = "abcdef", copy[3] = "";
    DLTensor array = {data, cpu, 1, {kDLUInt, 8, 1}, (int64_t[]){2}, (int64_t[]){3}, 1};
    rpcstack_object *tensor = rpcstack_session_create_tensor(session, &array, cpu);
    DLTensor target = *rpcstack_tensor_get_descriptor(tensor);
    ASSERT_FAILS(rpcstack_tensor_read(tensor, &target) < 0, "data is NULL");
    target.data = copy;
    assert(rpcstack_tensor_read(tensor, &target) == 0 && strcmp(copy, "be") == 0);
    target.device.device_type = kDLCUDA;
    ASSERT_FAILS(rpcstack_tensor_write(tensor, &target) < 0, "copy it to the CPU first");
    array.dtype.bits = 4;
    ASSERT_FAILS(!rpcstack_session_create_tensor(session, &array, cpu), "must be contiguous");
    array.ndim = 65;
    ASSERT_FAILS(!rpcstack_session_create_tensor(session, &array, cpu), "limit of 64");
    ASSERT_FAILS(rpcstack_function_call(tensor, nullptr, 0, nullptr) < 0, "not a function");
}

static void check_arguments(rpcstack_session *session, rpcstack_session *other_session)
{
    rpcstack_object *echo = get_function(session, nullptr, "testing.echo");
    rpcstack_value value = {RPCSTACK_FUNCTION,
                            .object = get_function(other_session, nullptr, "testing.echo")};
    ASSERT_FAILS(rpcstack_function_call(echo, &value, 1, nullptr) < 0, "to another session");
    value.type = 7;
    ASSERT_FAILS(rpcstack_function_call(echo, &value, 1, nullptr) < 0, "unknown type 7");

    /* A result may be the next call's argument. */
    static const char contents[1 << 23] = {[sizeof contents - 1] = 1};
    value = (rpcstack_value){RPCSTACK_BYTES, .bytes = {contents, sizeof contents}};
    for (int i = 0; i < 2; i++)
        assert(rpcstack_function_call(echo, &value, 1, &value) == 0);
    assert(value.bytes.size == sizeof contents &&
           memcmp(value.bytes.data, contents, sizeof contents) == 0);
}

static void check_fork(rpcstack_session *session)
{
    if (fork() == 0) {
        ASSERT_FAILS(rpcstack_session_upload(session, "a", "", 0) < 0, "the parent process");
        rpcstack_session_close(session);
        _exit(0);
    }
    int status;
    assert(wait(&status) > 0 && status == 0 && rpcstack_session_upload(session, "a", "", 0) == 0);
}

static void check_interruption(rpcstack_session *session, const char *path)
{
    rpcstack_object *module = rpcstack_session_load_module(session, path);
    rpcstack_object *sleep_ms = get_function(session, module, "sleep_ms");
    rpcstack_object_release(module);
    rpcstack_value duration = {RPCSTACK_INTEGER, .integer = 0};
    rpcstack_benchmark_options options = {1};
    assert(rpcstack_function_benchmark(sleep_ms, &duration, 1, &options, &(double){0}) == 0);

    signal(SIGALRM, record_signal);
    ualarm(10000, 0);
    duration.integer = 600000;
    ASSERT_FAILS(rpcstack_function_call(sleep_ms, &duration, 1, nullptr) < 0, "interrupted");
    ASSERT_FAILS(rpcstack_function_call(sleep_ms, &duration, 1, nullptr) < 0, "ended the session");
}

int main(int, char **argv)
{
    rpcstack_session_options options = {"127.0.0.1", .is_interrupted = is_interrupted};
    ASSERT_FAILS(!rpcstack_session_open(&options), "port 0");
    options.port = (int)strtol(argv[1], nullptr, 10);
    ASSERT_FAILS(!rpcstack_session_open(&options), "needs a key");
    options.key = "key";
    rpcstack_session *session = rpcstack_session_open(&options);
    rpcstack_session *other_session = rpcstack_session_open(&options);
    assert(session && other_session);
    check_arrays(session);
    check_arguments(session, other_session);
    check_fork(session);
    check_interruption(session, argv[2]);
    rpcstack_session_close(session);
    rpcstack_session_close(other_session);
}
