#include "cli/flags.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "config/values.h"

void rk_usage_error(const rk_syntax *syntax, const char *format, ...) {
    char problem[RK_ERROR_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    fprintf(stderr, "reknit %s: %s\nTry `reknit %s --help`.\n", syntax->command, problem,
            syntax->command);
    exit(RK_EXIT_USAGE);
}

bool rk_read_number(const char *text, int most, int *number) {
    uint32_t value = 0;
    rk_error ignored;
    if (rk_parse_count(text, 0, (uint32_t)most, &value, &ignored) != REKNIT_OK) {
        return false;
    }
    *number = (int)value;
    return true;
}

void rk_print_version(void) {
    printf("reknit %s\n", REKNIT_VERSION);
}

bool rk_is_help_flag(const char *argument) {
    return strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0;
}

static void print_help(const rk_syntax *syntax) {
    printf("Usage: reknit %s %s\n\n%s\n\nFlags:\n", syntax->command, syntax->usage,
           syntax->summary);
    for (const rk_flag *flag = syntax->flags; flag->name; flag++) {
        char spelling[64];
        snprintf(spelling, sizeof spelling, "--%s %s", flag->name,
                 flag->placeholder ? flag->placeholder : "");
        printf("  %-20s %s\n", spelling, flag->help);
    }
    if (syntax->settings) {
        printf("\nSettings:\n");
        rk_settings_print_flags(syntax->place, stdout);
    }
}

/* Returns the value that is joined to the flag, or NULL. -n is short for --workers. */
static const char *split_flag(const rk_syntax *syntax, const char *argument, char *name,
                              size_t size) {
    if (syntax->settings && argument[1] == 'n') {
        snprintf(name, size, "workers");
        return argument[2] ? argument + 2 + (argument[2] == '=') : NULL;
    }
    if (argument[1] != '-') {
        rk_usage_error(syntax, "there is no flag %s", argument);
    }
    const char *equals = strchrnul(argument, '=');
    snprintf(name, size, "%.*s", (int)(equals - argument - 2), argument + 2);
    return *equals ? equals + 1 : NULL;
}

static const rk_flag *find_flag(const rk_syntax *syntax, const char *name) {
    for (const rk_flag *flag = syntax->flags; flag->name; flag++) {
        if (strcmp(flag->name, name) == 0) {
            return flag;
        }
    }
    return NULL;
}

/* The settings' own hint knows nothing of the command's other flags. */
static void suggest_flag(const rk_syntax *syntax, const char *name) {
    for (const rk_flag *flag = syntax->flags; flag->name && name[0]; flag++) {
        if (strncmp(flag->name, name, strlen(name)) == 0) {
            rk_usage_error(syntax, "there is no flag --%s; did you mean --%s?", name, flag->name);
        }
    }
}

static void set_flag(const rk_syntax *syntax, const rk_flag *flag, const char *value) {
    if (!value[0]) {
        rk_usage_error(syntax, "--%s needs a value", flag->name);
    }
    if (flag->text) {
        *flag->text = value;
    } else if (!rk_read_number(value, flag->most, flag->number)) {
        rk_usage_error(syntax, "--%s is \"%s\", but must be a whole number from 0 to %d",
                       flag->name, value, flag->most);
    }
}

static bool is_boolean(const char *word) {
    bool value;
    rk_error ignored;
    return word && rk_parse_bool(word, &value, &ignored) == REKNIT_OK;
}

/* Returns the arguments that follow the flag and its value. */
static char **take_flag(const rk_syntax *syntax, char **arguments) {
    char name[128];
    const char *value = split_flag(syntax, *arguments++, name, sizeof name);
    const rk_flag *flag = find_flag(syntax, name);
    if (!flag && !syntax->settings) {
        rk_usage_error(syntax, "there is no flag --%s", name);
    }
    if (flag && flag->present) {
        if (value) {
            rk_usage_error(syntax, "--%s takes no value", name);
        }
        *flag->present = true;
        return arguments;
    }
    if (!value && !flag && rk_settings_is_switch(syntax->place, name) && !is_boolean(*arguments)) {
        value = "true";
    }
    if (!value) {
        value = *arguments && strncmp(*arguments, "--", 2) != 0 ? *arguments++ : "";
    }
    rk_error error;
    if (flag) {
        set_flag(syntax, flag, value);
    } else if (rk_settings_set(syntax->settings, syntax->place, name, value, &error) != REKNIT_OK) {
        suggest_flag(syntax, name);
        rk_usage_error(syntax, "%s", error.text);
    }
    return arguments;
}

char **rk_flags_parse(const rk_syntax *syntax, char **arguments) {
    while (*arguments && (*arguments)[0] == '-') {
        if (strcmp(*arguments, "--") == 0) {
            arguments++;
            break;
        }
        if (rk_is_help_flag(*arguments)) {
            print_help(syntax);
            exit(0);
        }
        if (strcmp(*arguments, "--version") == 0) {
            rk_print_version();
            exit(0);
        }
        arguments = take_flag(syntax, arguments);
    }
    rk_error error;
    if (syntax->settings &&
        rk_settings_check(syntax->settings, syntax->place, &error) != REKNIT_OK) {
        rk_usage_error(syntax, "%s", error.text);
    }
    if (*arguments && !syntax->takes_operands) {
        rk_usage_error(syntax, "\"%s\" was not expected", *arguments);
    }
    return arguments;
}
