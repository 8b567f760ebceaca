/* Data links whose packets are silently dropped, each in a network namespace of its own. */
#include <errno.h>
#include <net/if.h>
#include <sched.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "members.h"

#define SENDER "127.0.0.2"
#define RECEIVER "127.0.0.3"
#define FILTER(rules)                                                                              \
    "table ip cut { chain input { type filter hook input priority 0; " rules "}; }"
#define DROP_FROM(host) "ip saddr " host " drop; "

enum {
    TIMEOUT_MS = 2000,
    LENGTH = 32 * 1024 * 1024
};

TestSuite(silence, .fini = members_stop, .timeout = 60);

static bool run_nft(char *script) {
    char *arguments[] = {"nft", script, NULL};
    pid_t child = 0;
    int outcome = 0;
    return posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == 0 &&
           waitpid(child, &outcome, 0) == child && outcome == 0;
}

static void enter_own_network(void) {
    if (unshare(CLONE_NEWNET) != 0) {
        cr_skip_test("cannot make a network namespace: %s", strerror(errno));
    }
    if (!run_nft(FILTER(""))) {
        cr_skip_test("nft is missing, or cannot filter here");
    }
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    cr_assert_eq(ioctl(fd, SIOCSIFFLAGS, &loopback), 0);
    close(fd);
}

static void move_part_of(const rk_frame *frame, uint8_t *payload) {
    cr_assert_not(rk_mesh_send(meshes[0], 1, frame, payload));
    cr_assert_not(rk_mesh_peek(meshes[1], 0) && rk_mesh_receive(meshes[1], 0, payload));
    members_turn(1000);
}

static void assert_cut_is_noticed(char *filter, bool mid_transfer) {
    enter_own_network();
    members_start(SENDER, RECEIVER, TIMEOUT_MS);
    members_transfer(0, 1, 10);
    uint8_t *payload = rk_allocate(LENGTH, 1);
    rk_frame frame = {.length = LENGTH};
    if (mid_transfer) {
        AWAIT(rk_mesh_peek(meshes[1], 0), move_part_of(&frame, payload));
    }
    cr_assert(members_whole());
    cr_assert(run_nft(filter));
    int64_t cut_at = rk_now_ms();
    AWAIT(!members_whole(), mid_transfer ? move_part_of(&frame, payload) : members_turn(1000));
    rk_error why;
    int noticer = rk_mesh_broken(meshes[0], NULL) == RK_NO_SLOT;
    cr_assert_eq(rk_mesh_broken(meshes[noticer], &why), 1 - noticer);
    cr_log_info("after %d ms: %s", (int)(rk_now_ms() - cut_at), why.text);
    free(payload);
}

Test(silence, idle_link_cut_both_ways) {
    assert_cut_is_noticed(FILTER(DROP_FROM(SENDER) DROP_FROM(RECEIVER)), false);
}

Test(silence, idle_link_cut_from_the_sender) {
    assert_cut_is_noticed(FILTER(DROP_FROM(SENDER)), false);
}

Test(silence, idle_link_cut_from_the_receiver) {
    assert_cut_is_noticed(FILTER(DROP_FROM(RECEIVER)), false);
}

Test(silence, busy_link_cut_both_ways) {
    assert_cut_is_noticed(FILTER(DROP_FROM(SENDER) DROP_FROM(RECEIVER)), true);
}

Test(silence, busy_link_cut_from_the_sender) {
    assert_cut_is_noticed(FILTER(DROP_FROM(SENDER)), true);
}

Test(silence, busy_link_cut_from_the_receiver) {
    assert_cut_is_noticed(FILTER(DROP_FROM(RECEIVER)), true);
}
