#include "net/event_loop.h"

#include <fcntl.h>

reknit_status rk_event_loop_open(struct lws_context_creation_info *info,
                                 struct lws_context **context, struct lws_vhost **vhost,
                                 rk_error *error) {
    info->options |= LWS_SERVER_OPTION_EXPLICIT_VHOSTS;
    info->port = CONTEXT_PORT_NO_LISTEN_SERVER;
    info->http_proxy_address = ""; /* NULL would mean $http_proxy */
    lws_set_log_level(0, NULL);
    *context = lws_create_context(info);
    *vhost = *context ? lws_create_vhost(*context, info) : NULL;
    return *vhost ? REKNIT_OK : RK_FAIL(error, REKNIT_SYSTEM, "libwebsockets cannot start");
}

reknit_status rk_event_loop_watch(struct lws_vhost *vhost, const char *protocol,
                                  const rk_listener *listener, void *opaque, rk_error *error) {
    /* The library closes the descriptor that it is given. */
    lws_sock_file_fd_type copy = {.filefd = fcntl(listener->fd, F_DUPFD_CLOEXEC, 0)};
    struct lws *wsi = copy.filefd < 0 ? NULL
                                      : lws_adopt_descriptor_vhost(vhost, LWS_ADOPT_RAW_FILE_DESC,
                                                                   copy, protocol, NULL);
    if (!wsi) {
        return RK_FAIL_ERRNO(error, "cannot watch port %u", listener->port);
    }
    lws_set_opaque_user_data(wsi, opaque);
    return REKNIT_OK;
}
