/* One metadata service, and what each cloud's file makes of it. Private to notices/. */
#pragma once

#include <curl/curl.h>
#include <time.h>

#include "base/buffer.h"

enum {
    RK_METADATA_TIMEOUT_MS = 2000,
    RK_METADATA_MAX_REPLY = 256 << 10,
    RK_METADATA_WORD_SIZE = 256,
};

/* {0} with an origin is a new one. */
typedef struct {
    char *origin;
    CURL *easy;
    bool answered;                     /* a poll has succeeded */
    char word[RK_METADATA_WORD_SIZE];  /* kept between polls: a token, or the machine's name */
    char begun[RK_METADATA_WORD_SIZE]; /* the events that had started before the first poll */

    /* The latest reply. */
    long code;
    rk_buffer body;
    time_t date; /* by the service's clock, or else by ours */
} rk_metadata;

typedef struct {
    const char *method; /* NULL: GET */
    const char *path;
    const char *header;
    long timeout_ms; /* 0: RK_METADATA_TIMEOUT_MS */
} rk_metadata_request;

/* OK for a whole reply with the code 200. `code` is 0 unless a whole reply came. */
REKNIT_MUST_USE reknit_status rk_metadata_ask(rk_metadata *service, rk_metadata_request request,
                                              rk_error *error);

/* Asks for `word`, unless it is known. */
REKNIT_MUST_USE reknit_status rk_metadata_learn(rk_metadata *service, rk_metadata_request request,
                                                rk_error *error);

/* From the latest reply until `when`, and never negative. */
int64_t rk_metadata_ms_until(const rk_metadata *service, time_t when);

/* What a service announces. */
typedef struct {
    char id[128];    /* empty for nothing; differs when the announcement does */
    int64_t left_ms; /* INT64_MAX if it names no time */
} rk_warning;

/* Each fills in a warning that was {0}. A failure says nothing about the machine's future. */
typedef reknit_status rk_warning_reader(rk_metadata *service, rk_warning *warning, rk_error *error);
rk_warning_reader rk_read_aws, rk_read_gcp, rk_read_azure;
