/* The handle's lock, its end, and the questions that it answers. */
#include "client/world.h"

#include "base/text.h"

static const char *why_unusable(const reknit_world *world) {
    if (!world) {
        return "the world is NULL";
    }
    if (rk_connection_is_inherited(&world->connection)) {
        return "a forked child cannot use its parent's world";
    }
    return NULL;
}

reknit_status rk_world_enter(reknit_world *world) {
    if (!world || why_unusable(world)) {
        return REKNIT_INVALID;
    }
    pthread_mutex_lock(&world->lock);
    return REKNIT_OK;
}

reknit_status rk_world_leave(reknit_world *world, reknit_status status) {
    pthread_mutex_unlock(&world->lock);
    return status;
}

void rk_world_end(reknit_world *world, reknit_status status, const char *reason) {
    if (world->ended == REKNIT_OK) {
        world->ended = status;
        rk_text_copy(world->end_reason.text, sizeof world->end_reason.text, reason);
    }
}

reknit_status rk_world_check_alive(reknit_world *world) {
    if (world->ended != REKNIT_OK) {
        world->error = world->end_reason;
    }
    return world->ended;
}

reknit_status rk_world_check_open(reknit_world *world) {
    bool cut_short = world->ended != REKNIT_OK && !rk_queue_client_is_empty(&world->calls);
    if (world->stage == RK_STAGE_FINALIZED && !cut_short) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "no call may follow finalize");
    }
    RK_TRY(rk_world_check_alive(world));
    if (world->stage == RK_STAGE_JOINING) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "init has not completed");
    }
    return REKNIT_OK;
}

reknit_status rk_world_check_fixed(reknit_world *world, const char *what) {
    if (world->elastic) {
        return RK_FAIL(
            &world->error, REKNIT_INVALID,
            "%s needs every rank to stay, and this job is elastic: remove "
            "reknit.dev/min-workers or --min-workers, or use only the world's allreduce, "
            "broadcast, allgather and barrier",
            what);
    }
    return REKNIT_OK;
}

reknit_status rk_check_struct(const size_t *given, size_t known, const char *name,
                              rk_error *error) {
    enum {
        LARGEST_STRUCT = 1024
    };
    if (!given) {
        return RK_FAIL(error, REKNIT_INVALID, "the %s is NULL", name);
    }
    if (*given < known || *given > LARGEST_STRUCT) {
        return RK_FAIL(error, REKNIT_INVALID, "struct_size is %zu: set it to sizeof(%s)", *given,
                       name);
    }
    for (size_t i = known; i < *given; i++) {
        if (((const uint8_t *)given)[i] != 0) {
            return RK_FAIL(
                error, REKNIT_INVALID,
                "%s sets a field that is newer than this library, Reknit " REKNIT_VERSION, name);
        }
    }
    return REKNIT_OK;
}

static bool read_flag(reknit_world *world, const bool *flag) {
    if (rk_world_enter(world) != REKNIT_OK) {
        return false;
    }
    bool value = *flag;
    pthread_mutex_unlock(&world->lock);
    return value;
}

bool reknit_checkpoint_due(reknit_world *world) {
    return world && read_flag(world, &world->calls.checkpoint_due);
}

bool reknit_replaying(reknit_world *world) {
    return world && read_flag(world, &world->calls.replaying);
}

static int list_ranks(const reknit_world *world, const rk_slot_set *set, int *ranks) {
    int count = 0;
    for (int rank = 0; rank < world->size; rank++) {
        if (rk_slot_set_has(set, (uint32_t)(rank / world->processes))) {
            if (ranks) {
                ranks[count] = rank;
            }
            count++;
        }
    }
    return count;
}

/* False if that is not known. */
static bool look_up(reknit_world *world, reknit_ticket ticket, rk_contributor_change *change) {
    if (rk_world_enter(world) != REKNIT_OK) {
        return false;
    }
    bool known = world->contributor_log.count > 0 && ticket <= world->calls.completed;
    if (known) {
        *change =
            *rk_contributor_log_at(&world->contributor_log, ticket ? ticket : world->calls.waited);
    }
    pthread_mutex_unlock(&world->lock);
    return known;
}

int reknit_active(int *ranks, reknit_world *world) {
    rk_contributor_change change;
    return look_up(world, 0, &change) ? list_ranks(world, &change.active, ranks) : -1;
}

int reknit_contributors(int *ranks, reknit_ticket ticket, reknit_world *world) {
    rk_contributor_change change;
    return look_up(world, ticket, &change) ? list_ranks(world, &change.contributors, ranks) : -1;
}

bool reknit_is_chief(reknit_world *world) {
    rk_contributor_change change;
    return look_up(world, 0, &change) &&
           (int)rk_slot_set_lowest(&change.active) * world->processes == world->rank;
}

bool reknit_is_elastic(reknit_world *world) {
    return world && world->elastic;
}

bool reknit_is_traced(reknit_world *world) {
    return world && world->traced;
}

int reknit_rank(reknit_world *world) {
    return world ? world->rank : -1;
}

int reknit_size(reknit_world *world) {
    return world ? world->size : -1;
}

int reknit_local_rank(reknit_world *world) {
    return reknit_rank(world) < 0 ? -1 : world->rank % world->processes;
}

int reknit_local_size(reknit_world *world) {
    return reknit_rank(world) < 0 ? -1 : world->processes;
}

int reknit_inherited_size(reknit_world *world) {
    return reknit_rank(world) < 0 ? -1 : (int)world->inherited.workers * world->processes;
}

bool reknit_inherited_finished(reknit_world *world) {
    return reknit_rank(world) >= 0 && world->inherited.finished;
}

const char *reknit_error(reknit_world *world) {
    if (rk_world_enter(world) != REKNIT_OK) {
        return why_unusable(world);
    }
    rk_text_mend(world->error.text);
    pthread_mutex_unlock(&world->lock);
    return world->error.text;
}

int reknit_exit_code(reknit_status status) {
    switch (status) {
    case REKNIT_OK:
    case REKNIT_FINISHED:
        return 0;
    case REKNIT_RESTART:
    case REKNIT_UNAVAILABLE:
        return REKNIT_EXIT_RESTART;
    case REKNIT_FAILED:
    case REKNIT_MISMATCH:
    case REKNIT_NO_MEMORY:
        return REKNIT_EXIT_FAILED;
    default:
        return 1;
    }
}

const char *reknit_version(void) {
    return REKNIT_VERSION;
}
