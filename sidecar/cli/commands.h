/* The commands of `reknit`. Each takes the arguments after its name and returns the exit code. */
#pragma once

int rk_command_run(char **arguments);
int rk_command_sidecar(char **arguments);
int rk_command_status(char **arguments);
int rk_command_ready(char **arguments);
