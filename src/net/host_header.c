/* Compares a Host header with this machine's names. */
#include "net/host_header.h"

#include "base/strings.h"
#include "net/address.h"

#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

enum { LOOKUP_TIMEOUT_MILLISECONDS = 1000 };

/* getaddrinfo() can block for longer than hang_timeout, so a thread looks the name up. */
static struct {
    atomic_bool is_running, is_found;
    char hostname[HOST_MAX], canonical_name[HOST_MAX];
} lookup;

static void *find_canonical_name(void *)
{
    struct addrinfo *result, hints = {.ai_flags = AI_CANONNAME};
    if (getaddrinfo(lookup.hostname, nullptr, &hints, &result) == 0) {
        strncpy(lookup.canonical_name, result->ai_canonname, HOST_MAX - 1);
        freeaddrinfo(result);
        lookup.is_found = true;
    }
    lookup.is_running = false;
    return nullptr;
}

/* The name that `hostname --fqdn` prints. A failed lookup is repeated by the next call. */
static bool is_canonical_name(const char *name, const char *hostname)
{
    pthread_t thread;
    if (!lookup.is_running && !lookup.is_found) {
        memcpy(lookup.hostname, hostname, HOST_MAX);
        lookup.is_running = true;
        if (pthread_create(&thread, nullptr, find_canonical_name, nullptr) == 0)
            pthread_detach(thread);
        else
            lookup.is_running = false;
        for (int elapsed = 0; lookup.is_running && elapsed < LOOKUP_TIMEOUT_MILLISECONDS; elapsed++)
            poll(nullptr, 0, 1);
    }
    return lookup.is_found && strcasecmp(name, lookup.canonical_name) == 0;
}

/* DNS names ignore letter case, and a final dot is optional. */
static bool names_match(const char *name, const char *other_name)
{
    size_t length = strlen(name) - ends_with(name, ".");
    return strlen(other_name) - ends_with(other_name, ".") == length &&
           strncasecmp(name, other_name, length) == 0;
}

/* /etc/hosts often maps the hostname to a loopback address only, and so hides its domain. */
static bool is_search_domain(const char *domain)
{
    AUTO_FREE char *text = read_file("/etc/resolv.conf", &(size_t){0});
    AUTO_STRINGS lines = split_string(text, "\n");
    for (size_t line = 0; line < lines.count; line++) {
        AUTO_STRINGS words = split_string(lines.items[line], " \t");
        for (size_t i = 1; i < words.count; i++)
            if ((string_equal(words.items[0], "search") ||
                 string_equal(words.items[0], "domain")) &&
                names_match(domain, words.items[i]))
                return true;
    }
    return false;
}

static bool is_own_name(const char *name)
{
    char hostname[HOST_MAX] = "";
    gethostname(hostname, sizeof hostname - 1);
    size_t short_length = strcspn(hostname, ".");
    if (strcspn(name, ".") != short_length || strncasecmp(name, hostname, short_length) != 0)
        return false;
    if (!name[short_length] || names_match(name, hostname))
        return true;
    const char *domain = name + short_length + 1;
    return names_match(domain, "local") || is_search_domain(domain) ||
           is_canonical_name(name, hostname);
}

bool host_header_is_allowed(const char *authority, const char *configured_host,
                            const char *allowed_names)
{
    struct endpoint endpoint;
    if (!authority || endpoint_parse(authority, &endpoint) < 0)
        return false;
    char *name = endpoint.host;
    if (ends_with(name, "."))
        name[strlen(name) - 1] = '\0';
    AUTO_STRINGS allowed = split_string(allowed_names, ", ");
    strings_add(&allowed, "localhost");
    strings_add(&allowed, configured_host);
    for (size_t i = 0; i < allowed.count; i++)
        if (names_match(name, allowed.items[i]))
            return true;
    struct in6_addr address;
    return inet_pton(AF_INET, name, &address) || inet_pton(AF_INET6, name, &address) ||
           is_own_name(name);
}
