/* Usage: webhook TLS_DIR. The operator's server on loopback, with no Kubernetes API behind it. */
#include <signal.h>
#include <unistd.h>

#include "unit/operator/fixed_ring.h"
#include "webhook/server.h"

int main(int count, char **words) {
    RK_ASSERT(count == 2);
    signal(SIGPIPE, SIG_IGN);
    rk_server_options options = {
        .address = "127.0.0.1", .tls_dir = words[1], .admission = ADMISSION};
    rk_server *server;
    rk_error error;
    if (rk_server_start(&options, &server, &error) != REKNIT_OK) {
        fprintf(stderr, "%s\n", error.text);
        return 1;
    }
    fprintf(stderr, "{\"event\":\"listening\",\"port\":%d}\n", rk_server_port(server));
    for (;;) {
        pause();
    }
}
