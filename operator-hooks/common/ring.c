#include "common/ring.h"

#include <ctype.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "common/edit.h"
#include "protocol/roster.h"

#define LIVE_ANNOTATION "reknit.dev/live"

enum {
    HASH_BYTES = 4
};

rk_name rk_name_of(const char *readable, const char *seed) {
    rk_name name = {""};
    size_t length = 0;
    for (const char *next = readable; *next && length < sizeof name.text - 2 * HASH_BYTES - 2;
         next++) {
        if (isalnum((unsigned char)*next)) {
            name.text[length++] = (char)tolower((unsigned char)*next);
        } else if (length > 0) {
            name.text[length++] = '-';
        }
    }
    if (length > 0) {
        name.text[length] = '-';
    }
    rk_buffer both = {0};
    rk_put_format(&both, "%s/%s", readable, seed);
    unsigned char hash[SHA256_DIGEST_LENGTH];
    SHA256(both.data, both.length, hash);
    rk_buffer_free(&both);
    for (size_t i = 0; i < HASH_BYTES; i++) {
        rk_text_append(name.text, sizeof name.text, "%02x", hash[i]);
    }
    return name;
}

uint32_t rk_ring_min_workers(const cJSON *ring) {
    return (uint32_t)rk_json_integer(ring, "spec.minWorkers",
                                     rk_json_integer(ring, "spec.workers", 0));
}

bool rk_ring_owns_dependents(const cJSON *ring) {
    return rk_json_get(ring, "spec.job") || rk_json_get(ring, "spec.revision") ||
           cJSON_GetArraySize(rk_json_get(ring, "metadata.ownerReferences")) == 0;
}

rk_token_name rk_ring_token_name(const cJSON *ring) {
    rk_token_name name;
    snprintf(name.text, sizeof name.text, "%s-token", rk_json_text(ring, "spec.secretName"));
    return name;
}

bool rk_ring_failed(const cJSON *ring) {
    return rk_json_is(ring, "status.phase", rk_phase_name(RK_PHASE_FAILED));
}

bool rk_ring_ended(const cJSON *ring) {
    return rk_ring_failed(ring) ||
           rk_json_is(ring, "status.phase", rk_phase_name(RK_PHASE_FINISHED));
}

bool rk_ring_marked(const cJSON *ring, bool live) {
    const cJSON *mark = rk_json_member(rk_json_get(ring, "metadata.annotations"), LIVE_ANNOTATION);
    return cJSON_IsString(mark) && strcmp(mark->valuestring, live ? "yes" : "no") == 0;
}

void rk_ring_mark(cJSON *ring, bool live) {
    cJSON *annotations = rk_edit_object(rk_edit_object(ring, "metadata"), "annotations");
    rk_json_put_text(annotations, LIVE_ANNOTATION, live ? "yes" : "no");
}
