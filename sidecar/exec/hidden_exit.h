/* How a trainer has ended whose parent, such as a shell, does not pass that on. */
#pragma once

/* The code of the process behind this pidfd, which it closes. It is 0 unless the process has been
 * reaped, and before Linux 6.15. The kernel tells only those in the process's PID namespace, and so
 * not the sidecar. */
int rk_hidden_exit_code(int pidfd);
