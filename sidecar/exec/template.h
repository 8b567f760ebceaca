/* A template is a fork of a Python trainer, made during its imports, that goes on as the next
 * trainer. reknit/_launch/template.py makes it, and leaves it as a child of reknit-exec. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* To reknit-exec, its value is the PID of the sender's new template, or 0. To a template, it is the
 * order to go on, which that answers in the first way. */
#define RK_SIGNAL_TEMPLATE (SIGRTMIN + 1)

typedef struct {
    pid_t pid;        /* or 0 */
    int64_t woken_at; /* or 0 */
} rk_template;

/* Lets the trainers make templates, unless the command does more than run their Python. */
void rk_templates_allow(char *const *command, bool names_launcher);

/* Ends the present one. `pid` takes its place if it is a child of this process. */
void rk_template_replace(rk_template *self, pid_t pid);

/* Tells it once to go on. Returns false if there is none, or it has not answered in time. */
bool rk_template_wake(rk_template *self);
