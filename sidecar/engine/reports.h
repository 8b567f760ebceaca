/* Answers what the Python package reports about a script. */
#pragma once

#include "engine/socket_requests.h"

/* Turns an RK_PACKET_REPORT into its reply. */
void rk_report_answer(const rk_requests *requests, rk_local_rank *trainer, rk_packet *packet);
