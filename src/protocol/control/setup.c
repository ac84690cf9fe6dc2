/* Encodes and decodes a child's setup. */
#include "protocol/control/setup.h"

#include "base/error.h"
#include "protocol/control/control.h"
#include "protocol/raw_settings.h"

static json_t *encode_ports(const struct ports *ports)
{
    json_t *numbers = json_array();
    for (int port = 1; ports && port <= UINT16_MAX; port++)
        if (ports_contain(ports, port))
            json_array_append_new(numbers, json_integer(port));
    return numbers;
}

static struct ports *decode_ports(const json_t *numbers)
{
    struct ports *ports = json_array_size(numbers) ? NEW(struct ports) : nullptr;
    for (size_t i = 0; ports && i < json_array_size(numbers); i++)
        ports_add(ports, (uint16_t)json_integer_value(json_array_get(numbers, i)));
    return ports;
}

int setup_send(int channel, const struct setup *setup, int passed_fd)
{
    const struct endpoint *proxy = &setup->proxy;
    json_auto_t *members = json_pack(
        "{so sI si sb so sb ss* so so sf sf sb}", "settings",
        raw_settings_encode(&setup->settings.raw), "open_files", (json_int_t)setup->open_files,
        "port", setup->port, "drained", setup->drained, "reserved_ports",
        encode_ports(setup->reserved_ports), "held_data", setup->held_data, "proxy",
        proxy->port ? endpoint_format(proxy->host, proxy->port).text : nullptr, "argv",
        strings_encode(&setup->argv), "variables", strings_encode(&setup->variables), "grace",
        setup->grace, "join_timeout", setup->join_timeout, "shares_key", setup->shares_key);
    return control_send(channel, &(struct control){CONTROL_SETUP, .setup = {setup->name, members}},
                        passed_fd);
}

int setup_receive(int channel, struct setup *setup, int *passed_fd)
{
    AUTO_CONTROL message = {};
    if (control_receive(channel, &message, passed_fd) < 0 || message.kind != CONTROL_SETUP)
        return -1;
    json_t *texts, *reserved_ports, *argv, *variables;
    json_int_t open_files;
    int is_drained, held_data, shares_key;
    const char *proxy = nullptr;
    json_error_t error;
    *setup = (struct setup){};
    if (json_unpack_ex(message.setup.encoded, &error, JSON_STRICT,
                       "{so sI si sb so sb s?s so so sF sF sb}", "settings", &texts, "open_files",
                       &open_files, "port", &setup->port, "drained", &is_drained, "reserved_ports",
                       &reserved_ports, "held_data", &held_data, "proxy", &proxy, "argv", &argv,
                       "variables", &variables, "grace", &setup->grace, "join_timeout",
                       &setup->join_timeout, "shares_key", &shares_key) < 0)
        return fail("invalid setup message: %s", error.text);
    setup->name = copy_string(message.setup.child_name);
    setup->open_files = open_files;
    setup->drained = is_drained;
    setup->reserved_ports = decode_ports(reserved_ports);
    setup->held_data = held_data;
    setup->argv = strings_decode(argv);
    setup->variables = strings_decode(variables);
    setup->shares_key = shares_key;
    AUTO_RAW_SETTINGS raw = {};
    raw_settings_decode(texts, &raw);
    settings_load(&setup->settings, &raw);
    return proxy ? endpoint_parse(proxy, &setup->proxy) : 0;
}

void setup_clear(struct setup *setup)
{
    free(setup->name);
    free(setup->reserved_ports);
    settings_clear(&setup->settings);
    strings_clear(&setup->argv);
    strings_clear(&setup->variables);
}
