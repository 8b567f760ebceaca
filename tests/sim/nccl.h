/* A job's calls by NCCL, under the rules of protocol/nccl_vote.h. It runs after each seed's
 * cluster. */
#pragma once

void sim_nccl_run(void);
