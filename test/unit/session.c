/* Handles and tensor views, in a session that has no client. */
#include "unit.h"

#include "session/tensor_view.h"
#include "session/worker/function_tables.h"

static uint64_t add_tensor(struct session *session, int64_t size)
{
    DLTensor descriptor = {nullptr, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &size};
    struct tensor *tensor = tensor_allocate_on_cpu(&descriptor, (size_t)size, 0);
    uint64_t handle = handle_add(&session->handles, tensor);
    object_release(tensor);
    return handle;
}

static void test_handle_that_is_stale_or_of_another_type_is_rejected(void **)
{
    struct session session = {};
    struct handle_table *handles = &session.handles;
    uint64_t handle = add_tensor(&session, 1);
    assert_non_null(handle_get(handles, handle, TYPE_OBJECT));
    assert_fails_with(!handle_get(handles, handle, TYPE_MODULE), "not the handle of a live module");
    assert_int_equal(handle_remove(handles, handle, TYPE_TENSOR), 0);
    assert_true(add_tensor(&session, 1) != handle);
    assert_fails_with(!handle_get(handles, handle, TYPE_TENSOR), "not the handle of a live tensor");
    handle_table_clear(handles);
}

static void test_static_handle_of_each_function_is_unique(void **)
{
    for (const struct native *const *table = session_function_tables; *table; table++)
        for (const struct native *native = *table; native->name; native++)
            assert_ptr_equal(find_by_static_handle(session_function_tables,
                                                   get_session_function_handle(native->name)),
                             native);
    assert_int_equal(get_session_function_handle("absent"), 0);
}

static void test_view_outside_its_tensor_is_rejected(void **)
{
    struct session session = {};
    struct remote_tensor remote = {{nullptr, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &(int64_t){4}},
                                   add_tensor(&session, 10)};
    remote.descriptor.byte_offset = 6;
    const struct tensor_view *view = resolve_tensor(&session, &remote);
    assert_ptr_equal(get_tensor_data(&view->descriptor),
                     get_tensor_data(&view->owner->descriptor) + 6);
    assert_int_equal(check_extent(view, 4), 0);
    assert_fails_with(check_extent(view, 5) < 0, "5 bytes at offset 6 are outside");
    remote.descriptor.byte_offset = 11;
    assert_fails_with(!resolve_tensor(&session, &remote), "offset 11 is outside");
    remote.descriptor.device.device_id = 1;
    assert_fails_with(!resolve_tensor(&session, &remote), "on another device");
    packet_reader_clear(&session.connection.reader);
    handle_table_clear(&session.handles);
}

RUN_TESTS(TEST(test_handle_that_is_stale_or_of_another_type_is_rejected),
          TEST(test_static_handle_of_each_function_is_unique),
          TEST(test_view_outside_its_tensor_is_rejected))
