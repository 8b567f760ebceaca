/* A parser picks the numbers out of a name, spells the name again from them, and compares. */
#include "disk/names.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>

#include "base/text.h"

static uint64_t number_after(const char *name, const char *label, int base) {
    const char *found = strstr(name, label);
    return found ? strtoull(found + strlen(label), NULL, base) : 0;
}

rk_disk_name rk_disk_folder_name(const rk_saved_id *id) {
    rk_disk_name name = {""};
    rk_text_append(name.text, sizeof name.text,
                   "checkpoint-g%" PRIu64 "-p%" PRIu64 "-e%" PRIu64 "-s%" PRIu64, id->generation,
                   id->position, id->epoch, id->step);
    return name;
}

bool rk_disk_parse_folder_name(const char *name, rk_saved_id *id) {
    *id = (rk_saved_id){.generation = number_after(name, "-g", 10),
                        .position = number_after(name, "-p", 10),
                        .epoch = number_after(name, "-e", 10),
                        .step = number_after(name, "-s", 10)};
    return strcmp(name, rk_disk_folder_name(id).text) == 0;
}

rk_disk_name rk_disk_frozen_folder_name(const rk_image_layout *layout) {
    rk_disk_name name = {""};
    rk_text_append(name.text, sizeof name.text, "frozen-%016" PRIx64 "-n%" PRIu64,
                   layout->frozen_hash, rk_image_frozen_length(layout));
    return name;
}

bool rk_disk_is_frozen_folder(const char *name) {
    rk_image_layout layout = {.length = number_after(name, "-n", 10),
                              .frozen_hash = number_after(name, "-", 16)};
    return strcmp(name, rk_disk_frozen_folder_name(&layout).text) == 0;
}

static const char *const stems[] = {[RK_PART_COMMON] = "common",
                                    [RK_PART_SLOT] = "slot",
                                    [RK_PART_IMAGE] = "image",
                                    [RK_PART_FROZEN] = "frozen"};

static rk_disk_name spell_part(rk_disk_part part, const char *ending) {
    rk_disk_name name = {""};
    rk_text_append(name.text, sizeof name.text, "%s", stems[part.kind]);
    if (part.kind != RK_PART_COMMON) {
        rk_text_append(name.text, sizeof name.text, "-%" PRIu32, part.index);
    }
    if (part.kind >= RK_PART_IMAGE) {
        rk_text_append(name.text, sizeof name.text, "-of-%" PRIu32, part.shares);
    }
    rk_text_append(name.text, sizeof name.text, ".%s", ending);
    return name;
}

static bool parse_part(const char *name, const char *ending, rk_disk_part *part) {
    *part = (rk_disk_part){.index = (uint32_t)number_after(name, "-", 10),
                           .shares = (uint32_t)number_after(name, "-of-", 10)};
    for (size_t kind = 0; kind < RK_COUNT(stems); kind++) {
        part->kind = (rk_part_kind)kind;
        if (strcmp(name, spell_part(*part, ending).text) == 0) {
            return part->index < (part->kind >= RK_PART_IMAGE ? part->shares : RK_MAX_WORKERS) &&
                   part->shares <= RK_MAX_WORKERS;
        }
    }
    return false;
}

rk_disk_name rk_disk_part_name(rk_disk_part part) {
    return spell_part(part, "rk");
}

bool rk_disk_parse_part_name(const char *name, rk_disk_part *part) {
    return parse_part(name, "rk", part);
}

rk_disk_name rk_disk_done_name(rk_disk_part part) {
    return spell_part(part, "done");
}

bool rk_disk_parse_done_name(const char *name, rk_disk_part *part) {
    return parse_part(name, "done", part);
}

static rk_disk_name hidden_name(uint64_t number, const char *ending) {
    rk_disk_name name = {""};
    rk_text_append(name.text, sizeof name.text, ".reknit-%016" PRIx64 ".%s", number, ending);
    return name;
}

rk_disk_name rk_disk_owner_name(uint64_t job) {
    return hidden_name(job, "mark");
}

bool rk_disk_parse_owner_name(const char *name, uint64_t *job) {
    *job = number_after(name, "-", 16);
    return strcmp(name, rk_disk_owner_name(*job).text) == 0;
}

rk_disk_name rk_disk_lease_name(const rk_lease_name *lease) {
    rk_disk_name name = {""};
    rk_text_append(name.text, sizeof name.text,
                   ".reknit-%016" PRIx64 "-h%" PRIx64 "-n%" PRIu64 "-t%" PRId64 "%s.lease",
                   lease->job, lease->holder, lease->serial, lease->duration_ms,
                   lease->may_end ? ".ending" : "");
    return name;
}

bool rk_disk_parse_lease_name(const char *name, rk_lease_name *lease) {
    *lease = (rk_lease_name){.job = number_after(name, "-", 16),
                             .holder = number_after(name, "-h", 16),
                             .serial = number_after(name, "-n", 10),
                             .duration_ms = (int64_t)number_after(name, "-t", 10),
                             .may_end = strstr(name, ".ending") != NULL};
    return strcmp(name, rk_disk_lease_name(lease).text) == 0;
}

rk_disk_name rk_disk_temporary_name(void) {
    uint64_t number = 0;
    while (getrandom(&number, sizeof number, 0) != sizeof number) {
        RK_ASSERT(errno == EINTR);
    }
    return hidden_name(number, "tmp");
}

bool rk_disk_is_temporary(const char *name) {
    return strcmp(name, hidden_name(number_after(name, "-", 16), "tmp").text) == 0;
}
