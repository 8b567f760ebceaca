/* What a pod's sandbox runs: it holds the pod's namespaces open. */
#include <signal.h>
#include <stddef.h>

int main(void) {
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGTERM);
    sigaddset(&endings, SIGINT);
    sigprocmask(SIG_BLOCK, &endings, NULL);
    /* Orphans are reaped this way, in a pod that shares its process namespace. */
    signal(SIGCHLD, SIG_IGN);
    int received = 0;
    return sigwait(&endings, &received);
}
