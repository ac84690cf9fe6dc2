/* Parses lists of variables. */
#include "config/lists.h"

#include "base/error.h"
#include "base/strings.h"

#include <ctype.h>

/* Copies the word at *text without its quotes, and moves past it. */
static int parse_word(const char **text, char *word)
{
    char quote = '\0';
    for (; **text && (quote || !isspace((unsigned char)**text)); ++*text) {
        if (**text == quote)
            quote = '\0';
        else if (!quote && strchr("\"'", **text))
            quote = **text;
        else
            *word++ = **text;
    }
    *word = '\0';
    return quote ? fail("a %c is not closed", quote) : 0;
}

int parse_assignments(const char *text, struct strings *variables)
{
    AUTO_FREE char *word = copy_string(text);
    while (*(text += strspn(text, " \t\n\v\f\r"))) {
        if (parse_word(&text, word) < 0)
            return -1;
        if (strchr(",;", text[-1]))
            return fail("'%s' ends with '%c'; separate variables with spaces alone, or put the "
                        "value in quotes",
                        word, text[-1]);
        size_t name_length = 0;
        while (isalnum((unsigned char)word[name_length]) || word[name_length] == '_')
            name_length++;
        if (name_length == 0 || word[name_length] != '=')
            return fail("'%s' is not NAME=VALUE", word);
        strings_set_variable(variables, "%s", word);
    }
    return 0;
}
