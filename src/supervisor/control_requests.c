/* Each request changes the desired state, and is answered with the status. */
#include "supervisor/control_requests.h"

#include "base/error.h"
#include "supervisor/lifecycle.h"
#include "supervisor/reload.h"
#include "supervisor/status_poll.h"

#include <math.h>
#include <utlist.h>

/* The command has selected the children and the devices, from the status. */
static void control_devices(struct stack *stack, const struct control *request)
{
    struct child *child;
    DL_FOREACH (stack->children, child) {
        struct channel *channel = &child->process.channel;
        if (child->spec->role == ROLE_TRACKER && json_array_size(request->selection.device_ids))
            channel_send(channel,
                         &(struct control){request->kind,
                                           .selection.device_ids = request->selection.device_ids});
        if (!is_server_role(child->spec->role) ||
            !strings_contain(&request->selection.children, child->spec->name))
            continue;
        if (request->kind == CONTROL_KICK)
            channel_send(channel, &(struct control){request->kind});
        else if (request->kind != CONTROL_FORGET)
            child->should_drain = request->kind == CONTROL_DRAIN;
    }
}

static int execute_request(struct stack *stack, const struct control *request)
{
    switch (request->kind) {
    case CONTROL_STATUS_REQUEST:
        return 0;
    case CONTROL_RELOAD:
        return reload_stack(stack);
    case CONTROL_DRAIN:
    case CONTROL_RESUME:
    case CONTROL_KICK:
    case CONTROL_FORGET:
        control_devices(stack, request);
        return 0;
    default:
        return fail("unsupported control message of kind %d", (int)request->kind);
    }
}

/* Each of the three stop phases, and then the orphans, may need KILL and its timeout. */
static int64_t get_max_stop_seconds(const struct stack *stack)
{
    return (int64_t)ceil(stack_get_stop_timeout(stack, ROLE_COMMAND) +
                         stack_get_stop_timeout(stack, ROLE_COMMAND_SERVER) +
                         stack_get_stop_timeout(stack, ROLE_SERVER) + 4 * KILL_TIMEOUT_SECONDS);
}

void handle_control_request(struct stack *stack, struct channel *requester,
                            const struct control *request)
{
    if (request->kind == CONTROL_DOWN) {
        channel_send(requester,
                     &(struct control){CONTROL_STOPPING,
                                       .stop_timeout_seconds = get_max_stop_seconds(stack)});
        stack_stop(stack);
    } else if (execute_request(stack, request) < 0) {
        channel_send(requester, &(struct control){CONTROL_ERROR, .error = get_error_message()});
    } else {
        status_poll_start(stack, requester, request->kind == CONTROL_RELOAD);
    }
}
