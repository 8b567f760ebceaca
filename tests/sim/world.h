/* The simulated clock, its events, and the one source of chance. A run depends on its seed alone.
 */
#pragma once

#include "base/status.h"

typedef struct sim_process sim_process;
typedef struct sim_event sim_event;

struct sim_event {
    void (*run)(const sim_event *event);
    /* If set, the event waits while this process is frozen, and is dropped once it is dead. */
    sim_process *process;
    void *item;
    uint64_t number;
    int64_t time;
    uint64_t order;
};

extern int64_t sim_now; /* milliseconds */
extern bool sim_tracing;

void sim_world_begin(uint64_t seed);
void sim_world_end(void);

void sim_after(int64_t delay, sim_event event);

/* Moves the clock to the next event. False if there is none. */
bool sim_next_event(sim_event *event);

/* Zeroed memory that lasts until the end of the run. */
void *sim_allocate(size_t size);

uint64_t sim_mix(uint64_t a, uint64_t b);
uint64_t sim_random(void);
uint32_t sim_below(uint32_t limit);
int64_t sim_between(int64_t lowest, int64_t highest);
bool sim_one_in(uint32_t odds);

/* Up to `usual`, but now and then up to `rare`. */
int64_t sim_delay(int64_t usual, int64_t rare);

void sim_print(const char *who, const char *format, ...) RK_PRINTF(2, 3);
#define SIM_TRACE(...) (sim_tracing ? sim_print(__VA_ARGS__) : (void)0)

/* Aborts, like a failed assertion in the protocol. main.c then says how to repeat the run. */
_Noreturn void sim_violation(const char *format, ...) RK_PRINTF(1, 2);
#define SIM_CHECK(condition, ...) ((condition) ? (void)0 : sim_violation(__VA_ARGS__))
