#include "exec/template.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/process.h"
#include "exec/leftovers.h"

#define PARENT_VARIABLE "REKNIT_TEMPLATE_PARENT"

enum {
    ANSWER_MS = 30000 /* it may be amid an import, which a cold start would have to make too */
};

void rk_templates_allow(char *const *command, bool names_launcher) {
    const char *name = basename(command[0]);
    if (!names_launcher && fnmatch("python?([0-9]*)", name, FNM_EXTMATCH) == 0) {
        rk_set_variable(PARENT_VARIABLE, (uint32_t)getpid());
    } else {
        unsetenv(PARENT_VARIABLE);
    }
}

void rk_template_replace(rk_template *self, pid_t pid) {
    if (self->pid) {
        kill(self->pid, SIGKILL);
    }
    *self = (rk_template){.pid = pid > 0 && rk_is_child(pid) ? pid : 0};
}

bool rk_template_wake(rk_template *self) {
    if (self->pid && !self->woken_at) {
        self->woken_at = rk_now_ms();
        kill(self->pid, RK_SIGNAL_TEMPLATE);
    } else if (rk_now_ms() - self->woken_at > ANSWER_MS) {
        rk_template_replace(self, 0);
    }
    return self->pid != 0;
}
