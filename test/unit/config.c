/* The configuration file's syntax, and lists. */
#include "unit.h"

#include "config/file.h"
#include "config/lists.h"
#include "os/cpus.h"

static void test_value_loses_only_comment_and_quotes(void **)
{
    static const char *const cases[][2] = {
        {"a b ; note", "a b"},
        {"a#b;c\t# note", "a#b;c"},
        {"\"a ; b\" # it's \"so\"", "a ; b"},
        {"'\"'", "\""},
        {"\"/a path/x\" --flag 'y # z' ; note", "\"/a path/x\" --flag 'y # z'"},
        {"bob's # bob's", "bob's"},
        {"x --opt=\"a ;b\"", "x --opt=\"a ;b\""},
        {"; nothing", ""},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        AUTO_FREE char *text = format_string("[server a]\ncommand = %s\n", cases[i][0]);
        AUTO_CONFIG_FILE file = {};
        assert_int_equal(config_parse("f", text, strlen(text), &file), 0);
        assert_string_equal(raw_settings_get(&file.sections->raw, "command"), cases[i][1]);
    }
}

static void assert_share(const struct cpu_order *order, const char *reserved_list, int index,
                         int count, const char *expected)
{
    struct cpus reserved = {}, share = {};
    cpus_parse(reserved_list, &reserved);
    assert_int_equal(cpus_get_share(order, &reserved, index, count, &share), *expected != '\0');
    AUTO_FREE char *list = cpus_format(&share);
    assert_string_equal(list, expected);
}

static void test_default_share_keeps_cores_whole(void **)
{
    static const struct cpu_order order = {6, {{0, 0}, {3, 0}, {1, 1}, {4, 1}, {2, 2}, {5, 2}}};
    assert_share(&order, "", 0, 2, "0,3");
    assert_share(&order, "", 1, 2, "1,4");
    assert_share(&order, "0,3", 1, 2, "2,5");
    assert_share(&order, "0,3", 0, 1, "1,2,4,5");
    assert_share(&order, "", 5, 6, "5");
    assert_share(&order, "", 0, 7, "");
}

static void test_default_share_prefers_big_cores(void **)
{
    static const struct cpu_order order = {4, {{2, 2, 24}, {3, 3, 24}, {0, 0, 18}, {1, 1, 18}}};
    assert_share(&order, "", 0, 2, "2");
    assert_share(&order, "", 1, 2, "3");
    assert_share(&order, "", 2, 3, "0");
}

static void test_assignments_expand_nothing(void **)
{
    AUTO_STRINGS variables = {};
    assert_int_equal(parse_assignments(" A=0,1  B=\"x 'y'\"z C= D=$(id)*", &variables), 0);
    static const char *const expected[] = {"A=0,1", "B=x 'y'z", "C=", "D=$(id)*"};
    assert_int_equal(variables.count, COUNT(expected));
    for (size_t i = 0; i < COUNT(expected); i++)
        assert_string_equal(variables.items[i], expected[i]);
    assert_fails_with(parse_assignments("A=1 two", &variables), "'two' is not NAME=VALUE");
    assert_fails_with(parse_assignments("A='1", &variables), "not closed");
}

RUN_TESTS(TEST(test_value_loses_only_comment_and_quotes),
          TEST(test_default_share_keeps_cores_whole), TEST(test_default_share_prefers_big_cores),
          TEST(test_assignments_expand_nothing))
