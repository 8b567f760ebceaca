#include "exec/command.h"

#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/buffer.h"

enum {
    MOST_SCRIPTS = 16,
    LARGEST_SCRIPT = 1 << 20
};

/* `deepspeed` counts only where a program's name can stand, as it is a package and a flag too. */
static const char launchers[] =
    "[[:space:]/;&|(\"'](torchrun|torch\\.distributed\\.(run|launch)|"
    "accelerate([[:space:]]+|-|\\.commands\\.)launch)[[:space:]\"']|"
    "(^|[;&|(]| -[a-z]*c |exec |env )[[:blank:]]*([A-Z_][A-Z0-9_]*=[^ ]* +)*"
    "([^ ]*/bin/)?deepspeed[[:blank:]]";

static bool matches(const char *pattern, const char *text) {
    regex_t compiled;
    if (regcomp(&compiled, pattern, REG_EXTENDED | REG_NOSUB | REG_NEWLINE) != 0) {
        return false;
    }
    bool found = regexec(&compiled, text, 0, NULL, 0) == 0;
    regfree(&compiled);
    return found;
}

static void add_line(rk_buffer *text, const char *line) {
    rk_put_bytes(text, " ", 1);
    rk_put_bytes(text, line, strlen(line));
}

/* Without its comments. Returns false if there is no shell script at this path. */
static bool add_script(rk_buffer *text, const char *path) {
    struct stat found;
    if (stat(path, &found) != 0 || !S_ISREG(found.st_mode) || found.st_size > LARGEST_SCRIPT) {
        return false;
    }
    FILE *file = fopen(path, "re");
    if (!file) {
        return false;
    }
    char *line = NULL;
    size_t size = 0;
    bool has_line = getline(&line, &size, file) > 0;
    bool is_script = has_line && (matches("\\.(ba)?sh$", path) || matches("^#!.*sh( |$)", line));
    for (; is_script && has_line; has_line = getline(&line, &size, file) > 0) {
        add_line(text, line[strspn(line, " \t")] == '#' ? "\n" : line);
    }
    free(line);
    fclose(file);
    return is_script;
}

/* A script's words come after the command's, so the scripts that it runs are read too. */
static void add_scripts(rk_buffer *text) {
    static const char separators[] = " \t\n;&|()\"'";
    int scripts = 0;
    for (size_t at = 0; at < text->length && scripts < MOST_SCRIPTS; at++) {
        const char *rest = rk_buffer_text(text) + at;
        size_t length = strcspn(rest, separators);
        char *word = strndup(rest, length);
        scripts += word && add_script(text, word);
        free(word);
        at += length;
    }
}

static rk_buffer text_of(char *const *command) {
    rk_buffer text = {0};
    for (; *command; command++) {
        add_line(&text, *command);
    }
    add_line(&text, "\n");
    return text;
}

bool rk_sets_pythonpath(char *const *command) {
    rk_buffer text = text_of(command);
    add_scripts(&text);
    bool found = matches("PYTHONPATH=|(unset|-u) PYTHONPATH", rk_buffer_text(&text));
    rk_buffer_free(&text);
    return found;
}

bool rk_names_launcher(char *const *command) {
    rk_buffer text = text_of(command);
    bool found = matches(launchers, rk_buffer_text(&text));
    if (!found) {
        add_scripts(&text);
        /* A script that looks for Reknit may call its launcher only without it. */
        found = matches(launchers, rk_buffer_text(&text)) &&
                !strstr(rk_buffer_text(&text), "REKNIT_DIR");
    }
    rk_buffer_free(&text);
    return found;
}

#define ARGUMENT "[^;&|<>()`\"'\\#\n]|'[^']*'|\"[^\"`\\]*\"|\\\\\n"

/* Only programs that cannot be the trainer may come before it. The first group is all of those. */
static const char prepared_python[] =
    "^(([[:space:]]*(set|cd|export|echo|mkdir|cp|mv|ln|tar|unzip|curl|wget|git|pip3?|apt-get|aws|"
    "gsutil|hf)[[:blank:]](" ARGUMENT ")*(&&|;|\n))+[[:space:]]*(exec[[:blank:]]+)?)"
    "([[:alnum:]_./-]*/)?python[0-9.]*[[:blank:]](" ARGUMENT
    "|[<>]|>&|\\|[[:blank:]])*[[:space:]]*$";

bool rk_delegate_python(char **command) {
    if (!command[1] || !command[2] || !matches("(^|/)(ba|da)?sh$", command[0]) ||
        !matches("^-[a-z]*c$", command[1]) || strstr(command[2], "LOCAL_RANK")) {
        return false;
    }
    regex_t compiled;
    regmatch_t groups[2];
    if (regcomp(&compiled, prepared_python, REG_EXTENDED) != 0) {
        return false;
    }
    const char *line = command[2];
    char *changed = NULL;
    bool found = regexec(&compiled, line, RK_COUNT(groups), groups, 0) == 0 &&
                 asprintf(&changed, "%.*s\"$REKNIT_EXEC\" --delegate %s", (int)groups[1].rm_eo,
                          line, line + groups[1].rm_eo) > 0;
    regfree(&compiled);
    command[2] = found ? changed : command[2];
    return found;
}
