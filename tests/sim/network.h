/* Control links, which behave like TCP, and the partitions that stall them. */
#pragma once

#include "sim/process.h"

void sim_network_begin(void);

uint64_t sim_network_dial(sim_process *process, const char *host);
void sim_network_send(sim_process *process, uint64_t link, const void *bytes, size_t length);
void sim_network_hang_up(sim_process *process, uint64_t link);

/* What the kernel does for a process that has died. */
void sim_network_close_all(sim_process *process);

/* Both ends of each of its links see that link close, and lose what was under way. */
void sim_network_reset(sim_process *process);

/* Holds back all packets in this direction for a time. */
void sim_network_cut(uint32_t from_pod, uint32_t to_pod, int64_t duration);
bool sim_network_passes(const sim_pod *from, const sim_pod *to);

int64_t sim_network_delay(void);

/* No new link opens for this long: every dial fails at once, as behind a firewall. */
void sim_network_refuse(int64_t duration);

/* The same, but a dial gets no answer. */
void sim_network_drop_dials(int64_t duration);
