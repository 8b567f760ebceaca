#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/flags.h"

static const struct {
    const char *name;
    int (*run)(char **arguments);
    const char *summary;
} commands[] = {
    {"run", rk_command_run, "run a whole job on this machine"},
    {"check", rk_command_check, "show that a PyTorch trainer recovers with the same bits"},
    {"status", rk_command_status, "show the roster, the journal and the recoveries"},
    {"sidecar", rk_command_sidecar, "serve one trainer; this is what the webhook injects"},
    {"ready", rk_command_ready, "exit 0 if the sidecar accepts connections"},
};

static void print_usage(FILE *out) {
    fprintf(out, "Usage: reknit COMMAND [FLAGS]\n\n"
                 "Keeps distributed training going when workers are lost.\n\nCommands:\n");
    for (size_t i = 0; i < RK_COUNT(commands); i++) {
        fprintf(out, "  %-9s %s\n", commands[i].name, commands[i].summary);
    }
    fprintf(out, "\n`reknit COMMAND --help` lists a command's flags, and `reknit --version` gives "
                 "the release.\n");
}

int main(int count, char **arguments) {
    if (count < 2) {
        print_usage(stderr);
        return RK_EXIT_USAGE;
    }
    const char *name = arguments[1];
    char *help[] = {"--help", NULL};
    char **rest = arguments + 2;
    if (strcmp(name, "help") == 0 && *rest && !rk_is_help_flag(*rest)) {
        name = *rest;
        rest = help;
    }
    if (rk_is_help_flag(name) || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return 0;
    }
    if (strcmp(name, "--version") == 0 || strcmp(name, "version") == 0) {
        rk_print_version();
        return 0;
    }
    for (size_t i = 0; i < RK_COUNT(commands); i++) {
        if (strcmp(name, commands[i].name) == 0) {
            return commands[i].run(rest);
        }
    }
    fprintf(stderr, "reknit: there is no command \"%s\"\n\n", name);
    print_usage(stderr);
    return RK_EXIT_USAGE;
}
