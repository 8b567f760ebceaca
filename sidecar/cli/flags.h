/* A command's flags, as `--flag value` or `--flag=value`. */
#pragma once

#include "config/settings.h"

enum {
    RK_EXIT_USAGE = 2
};

/* Exactly one of `text`, `number` and `present` says where the flag goes. */
typedef struct {
    const char *name;
    const char *placeholder; /* for the value, in --help */
    const char *help;
    const char **text;
    int *number; /* from 0 to `most` */
    int most;
    bool *present;
} rk_flag;

typedef struct {
    const char *command;
    const char *usage;
    const char *summary;
    const rk_flag *flags;  /* ends with {0} */
    rk_settings *settings; /* takes the other flags, unless NULL */
    rk_setting_place place;
    bool takes_operands;
} rk_syntax;

/* Returns the operands, which follow `--` or start at the first word that is no flag. Exits after
 * --help or --version, and on a mistake. */
char **rk_flags_parse(const rk_syntax *syntax, char **arguments);

_Noreturn void rk_usage_error(const rk_syntax *syntax, const char *format, ...) RK_PRINTF(2, 3);

/* A whole number from 0 to `most`, spelled as in a setting. */
REKNIT_MUST_USE bool rk_read_number(const char *text, int most, int *number);

void rk_print_version(void);

bool rk_is_help_flag(const char *argument);
