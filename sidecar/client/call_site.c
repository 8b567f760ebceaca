#include "client/call_site.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

/* The end of a path says the most. */
static void keep_end(char site[RK_SITE_SIZE], const char *text) {
    size_t length = strlen(text);
    if (length < RK_SITE_SIZE) {
        rk_text_copy(site, RK_SITE_SIZE, text);
    } else {
        snprintf(site, RK_SITE_SIZE, "...%s", text + length - (RK_SITE_SIZE - sizeof "..."));
    }
    rk_text_mend(site);
}

void rk_call_site_describe(char site[RK_SITE_SIZE], const char *given, const void *return_address) {
    if (given) {
        keep_end(site, given);
        return;
    }
    /* One byte back lies in the call itself, so addr2line names the call's line. */
    const char *address = (const char *)return_address - 1;
    Dl_info module;
    if (!dladdr(address, &module) || !module.dli_fname) {
        snprintf(site, RK_SITE_SIZE, "%p", (const void *)address);
        return;
    }
    char text[512];
    snprintf(text, sizeof text, "%s+0x%tx", basename(module.dli_fname),
             address - (const char *)module.dli_fbase);
    keep_end(site, text);
}
