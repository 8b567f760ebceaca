/* `reknit status` and `reknit ready`. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/process.h"
#include "cli/query.h"
#include "cli/workspace.h"

static bool find_worker(const char *directory, uint32_t id, char path[PATH_MAX]) {
    rk_error ignored;
    return rk_path_join(path, directory, rk_worker_name(id).text, &ignored) == REKNIT_OK &&
           access(path, F_OK) == 0;
}

/* In the directory of a `reknit run`, the first worker that trains speaks for the job, or else the
 * first that answers. */
static reknit_status query(const char *directory, cJSON **state, rk_error *error) {
    char path[PATH_MAX];
    if (!find_worker(directory, 0, path)) {
        return rk_query_state(directory, state, error);
    }
    for (uint32_t id = 0; find_worker(directory, id, path); id++) {
        cJSON *answer = NULL;
        if (rk_query_state(path, &answer, error) != REKNIT_OK) {
            continue;
        }
        if (rk_json_is(answer, "role", "active")) {
            cJSON_Delete(*state);
            *state = answer;
            break;
        }
        if (*state) {
            cJSON_Delete(answer);
        } else {
            *state = answer;
        }
    }
    return *state ? REKNIT_OK : REKNIT_UNAVAILABLE;
}

static const char *text_or_dash(const cJSON *object, const char *key) {
    const char *text = rk_json_text(object, key);
    return text[0] ? text : "-";
}

static int column_width(const cJSON *slots, const char *key) {
    size_t width = strlen(key);
    const cJSON *slot = NULL;
    cJSON_ArrayForEach(slot, slots) {
        width = RK_MAX(width, strlen(rk_json_text(slot, key)));
    }
    return (int)width;
}

static void print_slots(const cJSON *slots) {
    int pod_width = column_width(slots, "pod");
    int node_width = column_width(slots, "node");
    int host_width = RK_MAX(column_width(slots, "host"), (int)strlen("ADDRESS"));
    printf("\nSLOT  %-*s  %-*s  %-*s  STATE    UNDERSTUDY\n", pod_width, "POD", node_width, "NODE",
           host_width, "ADDRESS");
    const cJSON *slot = NULL;
    cJSON_ArrayForEach(slot, slots) {
        printf("%-4" PRId64 "  %-*s  %-*s  %-*s  %-7s  %s\n", rk_json_integer(slot, "slot", 0),
               pod_width, text_or_dash(slot, "pod"), node_width, text_or_dash(slot, "node"),
               host_width, text_or_dash(slot, "host"), text_or_dash(slot, "state"),
               text_or_dash(slot, "understudy"));
    }
}

/* A reason can quote a call's name, and that is anything that a trainer chose. */
static void escape_texts(cJSON *object) {
    cJSON *item = NULL;
    cJSON_ArrayForEach(item, object) {
        if (cJSON_IsString(item)) {
            rk_buffer text = {0};
            rk_put_escaped(&text, item->valuestring, false);
            RK_ASSERT(cJSON_SetValuestring(item, rk_buffer_text(&text)));
            rk_buffer_free(&text);
        }
    }
}

static void print_table(cJSON *state) {
    cJSON *slots = cJSON_GetObjectItemCaseSensitive(state, "slots");
    cJSON *slot = NULL;
    escape_texts(state);
    cJSON_ArrayForEach(slot, slots) {
        escape_texts(slot);
    }
    printf("Job:         %s, epoch %" PRId64 ", generation %" PRId64 "\n",
           rk_json_text(state, "phase"), rk_json_integer(state, "epoch", 0),
           rk_json_integer(state, "generation", 0));
    if (rk_json_text(state, "reason")[0]) {
        printf("Reason:      %s\n", rk_json_text(state, "reason"));
    }
    if (rk_json_text(state, "stalled")[0]) {
        printf("Stalled:     waiting for rank %s\n", rk_json_text(state, "stalled"));
    }
    printf("Leader:      %s\n", text_or_dash(state, "leader"));
    printf("Checkpoint:  step %" PRId64 "\n", rk_json_integer(state, "step", 0));
    printf("Recoveries:  %" PRId64 "\n", rk_json_integer(state, "recoveries", 0));
    printf("Spares:      %" PRId64 "\n", rk_json_integer(state, "spares", 0));
    printf("Sidecar:     %s, %s, %s", rk_json_text(state, "pod"), rk_json_text(state, "role"),
           rk_json_text(state, "state"));
    if (rk_json_integer(state, "slot", 0) >= 0) {
        printf(", slot %" PRId64, rk_json_integer(state, "slot", 0));
    }
    if (rk_json_text(state, "notice")[0]) {
        printf("\nNotice:      %s", rk_json_text(state, "notice"));
    }
    if (rk_json_true(state, "trainer")) {
        printf("\nTrainer:     at call %" PRId64 "\n", rk_json_integer(state, "trainer_calls", 0));
    } else {
        printf("\nTrainer:     not attached\n");
    }
    printf("Journal:     %" PRId64 " calls, %s of %s\n", rk_json_integer(state, "calls", 0),
           rk_text_bytes((uint64_t)rk_json_integer(state, "journal_bytes", 0)).text,
           rk_text_bytes((uint64_t)rk_json_integer(state, "journal_limit_bytes", 0)).text);
    print_slots(slots);
}

static void print_json(const cJSON *state) {
    char *text = cJSON_PrintUnformatted(state);
    RK_ASSERT(text);
    puts(text);
    cJSON_free(text);
}

int rk_command_status(char **arguments) {
    const char *directory = rk_sidecar_directory();
    bool json = false;
    const rk_flag flags[] = {
        {"dir", "DIR", "a sidecar's directory, or a run's (default $REKNIT_DIR, then /reknit)",
         .text = &directory},
        {"json", NULL, "print one JSON object", .present = &json},
        {0}};
    rk_flags_parse(&(rk_syntax){.command = "status",
                                .usage = "[--json] [--dir DIR]",
                                .summary = "Shows the job as one of its sidecars sees it.",
                                .flags = flags},
                   arguments);
    cJSON *state = NULL;
    rk_error error;
    if (query(directory, &state, &error) != REKNIT_OK) {
        fprintf(stderr, "reknit status: %s\n", error.text);
        return EXIT_FAILURE;
    }
    if (json) {
        print_json(state);
    } else {
        print_table(state);
    }
    cJSON_Delete(state);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        perror("reknit status: cannot write");
        return EXIT_FAILURE;
    }
    return 0;
}

/* Before the job has begun there is nothing to hold, and pods that start in order must not wait. */
static bool has_caught_up(const cJSON *state) {
    if (rk_json_is(state, "leader", "")) {
        return false;
    }
    if (!rk_json_is(state, "phase", "Running") && !rk_json_is(state, "phase", "Paused")) {
        return true;
    }
    if (rk_json_is(state, "role", "active")) {
        return rk_json_is(state, "state", "live") ||
               (rk_json_is(state, "state", "paused") && rk_json_integer(state, "calls", 0) > 0);
    }
    /* A pod with no slot is a true spare only if no slot waits for it. */
    bool wanted = !rk_json_is(state, "role", "spare") || rk_json_integer(state, "spares", 0) == 0;
    const cJSON *slots = rk_json_member(state, "slots");
    const cJSON *slot = NULL;
    cJSON_ArrayForEach(slot, slots) {
        wanted = wanted || rk_json_is(slot, "state", "empty");
    }
    return !wanted;
}

static reknit_status check_caught_up(const char *directory, rk_error *error) {
    cJSON *state = NULL;
    RK_TRY(rk_query_state(directory, &state, error));
    bool caught_up = has_caught_up(state);
    cJSON_Delete(state);
    return caught_up ? REKNIT_OK
                     : RK_FAIL(error, REKNIT_UNAVAILABLE,
                               "this worker does not hold the job's state yet");
}

int rk_command_ready(char **arguments) {
    const char *directory = rk_sidecar_directory();
    bool caught_up = false;
    const rk_flag flags[] = {
        {"dir", "DIR", "the sidecar's directory (default $REKNIT_DIR, then /reknit)",
         .text = &directory},
        {"caught-up", NULL, "also fail while it is still joining a job that has begun",
         .present = &caught_up},
        {0}};
    rk_flags_parse(&(rk_syntax){.command = "ready",
                                .usage = "[--caught-up] [--dir DIR]",
                                .summary = "Exits 0 if the sidecar accepts connections, else 1.",
                                .flags = flags},
                   arguments);
    rk_error error;
    if ((caught_up ? check_caught_up : rk_query_ready)(directory, &error) != REKNIT_OK) {
        fprintf(stderr, "reknit ready: %s\n", error.text);
        return EXIT_FAILURE;
    }
    return 0;
}
