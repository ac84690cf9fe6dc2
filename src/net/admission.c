/* Parses --allow, and checks a peer's address and user against it. */
#include "net/admission.h"

#include "base/error.h"
#include "base/strings.h"
#include "base/text.h"
#include "os/peer_user.h"

#include <grp.h>
#include <pwd.h>

struct rule {
    enum { RULE_NETWORK, RULE_USER, RULE_GROUP, RULE_THIS_HOST } kind;
    id_t id;
    uint8_t network[16];
    size_t size, bits;
};

static const char *const private_networks[] = {
    "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16", "fc00::/7", "fe80::/10",
};

static int append_rule(struct admission *admission, struct rule rule)
{
    admission->rules =
        check_allocation(reallocarray(admission->rules, admission->count + 1, sizeof rule));
    admission->rules[admission->count++] = rule;
    return 0;
}

static int add_network(struct admission *admission, const char *text)
{
    AUTO_FREE char *host = check_allocation(strndup(text, strcspn(text, "/")));
    const char *suffix = text + strlen(host);
    struct rule rule = {.kind = RULE_NETWORK, .size = strchr(host, ':') ? 16 : 4};
    long long bits = 8 * (long long)rule.size;
    if (inet_pton(rule.size == 4 ? AF_INET : AF_INET6, host, rule.network) != 1 ||
        (*suffix && parse_integer(suffix + 1, 0, bits, &bits) < 0))
        return fail("'%s' is not an address, a network, 'private', user:NAME or group:NAME", text);
    rule.bits = (size_t)bits;
    return append_rule(admission, rule);
}

static int add_account(struct admission *admission, const char *name, bool is_group)
{
    const struct passwd *user = is_group ? nullptr : getpwnam(name);
    const struct group *group = is_group ? getgrnam(name) : nullptr;
    long long id = user ? user->pw_uid : group ? group->gr_gid : 0;
    if (!user && !group && parse_integer(name, 0, UINT32_MAX, &id) < 0)
        return fail("there is no %s '%s'", is_group ? "group" : "user", name);
    return append_rule(admission,
                       (struct rule){.kind = is_group ? RULE_GROUP : RULE_USER, .id = (id_t)id});
}

static int parse_entry(struct admission *admission, const char *entry)
{
    if (skip_prefix(entry, "user:") || skip_prefix(entry, "group:"))
        return add_account(admission, strchr(entry, ':') + 1, *entry == 'g');
    if (!string_equal(entry, "private"))
        return add_network(admission, entry);
    for (size_t i = 0; i < COUNT(private_networks); i++)
        add_network(admission, private_networks[i]);
    return 0;
}

int admission_parse(const char *list, struct admission *admission)
{
    AUTO_STRINGS entries = split_string(list, ", \t");
    struct admission parsed = {};
    for (size_t i = 0; i < entries.count; i++)
        if (parse_entry(&parsed, entries.items[i]) < 0) {
            admission_clear(&parsed);
            return -1;
        }
    *admission = parsed;
    return 0;
}

int admission_init(const char *list, const union address *bound, struct admission *admission)
{
    if (list || address_is_loopback(bound))
        return admission_parse(list ? list : "", admission);
    admission_parse("private", admission);
    return append_rule(admission, (struct rule){.kind = RULE_THIS_HOST});
}

void admission_clear(struct admission *admission)
{
    free(admission->rules);
    *admission = (struct admission){};
}

static bool matches_address(const struct rule *rule, const union address *peer)
{
    if (rule->kind == RULE_THIS_HOST)
        return address_is_loopback(peer);
    size_t size, full_bytes = rule->bits / 8, extra_bits = rule->bits % 8;
    const uint8_t *bytes = address_get_bytes(peer, &size);
    return rule->kind == RULE_NETWORK && size == rule->size &&
           memcmp(bytes, rule->network, full_bytes) == 0 &&
           (extra_bits == 0 ||
            (bytes[full_bytes] ^ rule->network[full_bytes]) >> (8 - extra_bits) == 0);
}

static bool is_group_member(uid_t uid, gid_t group)
{
    const struct passwd *user = getpwuid(uid);
    if (!user)
        return false;
    int count = NGROUPS_MAX;
    AUTO_FREE gid_t *groups = check_allocation(malloc(NGROUPS_MAX * sizeof(gid_t)));
    for (int i = getgrouplist(user->pw_name, user->pw_gid, groups, &count); i > 0; i--)
        if (groups[i - 1] == group)
            return true;
    return false;
}

static bool matches_user(const struct rule *rule, uid_t uid)
{
    return rule->kind == RULE_THIS_HOST || (rule->kind == RULE_USER && rule->id == uid) ||
           (rule->kind == RULE_GROUP && is_group_member(uid, rule->id));
}

int admission_check(const struct admission *admission, int connection)
{
    union address peer = get_peer_address(connection), local = get_local_address(connection);
    if (peer.any.sa_family == AF_UNSPEC)
        return fail("refused a peer that had already reset its connection");
    for (size_t i = 0; i < admission->count; i++)
        if (matches_address(&admission->rules[i], &peer))
            return 0;

    uid_t uid;
    if (get_peer_user(&peer.any, &local.any, &uid) < 0) {
        struct label host = address_format_host(&peer);
        host.text[strcspn(host.text, "%")] = '\0';
        if (address_is_loopback(&peer))
            return fail("refused %s, whose user cannot be established (%s); --allow %s admits "
                        "every local user",
                        address_format(&peer).text, get_error_message(), host.text);
        return fail("refused %s; --allow %s would admit it", address_format(&peer).text, host.text);
    }
    if (uid == 0 || uid == geteuid())
        return 0;
    for (size_t i = 0; i < admission->count; i++)
        if (matches_user(&admission->rules[i], uid))
            return 0;
    const struct passwd *user = getpwuid(uid);
    AUTO_FREE char *name = user ? copy_string(user->pw_name) : format_string("%u", uid);
    return fail("refused %s of local user %s; --allow user:%s would admit it",
                address_format(&peer).text, name, name);
}
