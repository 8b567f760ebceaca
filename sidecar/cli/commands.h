/* The commands of `reknit`. Each takes the arguments after its name and returns the exit code. */
#pragma once

#include "cli/worker.h"

int rk_command_run(char **arguments);
int rk_command_check(char **arguments);
int rk_command_sidecar(char **arguments);
int rk_command_status(char **arguments);
int rk_command_ready(char **arguments);

/* `reknit run`, once its arguments are read. `directory` may be NULL. */
int rk_run_job(rk_local_job *job, const char *directory);
