#include "config/settings.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

static rk_error error;

static void annotate(rk_settings *settings, const char *name, const char *value) {
    cr_assert_eq(rk_settings_set(settings, RK_IN_ANNOTATION, name, value, &error), REKNIT_OK, "%s",
                 error.text);
}

static const char *refusal(rk_setting_place place, const char *name, const char *value) {
    rk_settings settings = rk_settings_default();
    cr_assert_eq(rk_settings_set(&settings, place, name, value, &error), REKNIT_INVALID);
    return error.text;
}

static void collect(void *flags, const char *flag) {
    rk_put_format(flags, "%s ", flag);
}

static void expect_flags(const rk_settings *settings, const char *expected) {
    rk_buffer flags = {0};
    rk_settings_to_flags(settings, collect, &flags);
    cr_assert_str_eq(rk_buffer_text(&flags), expected);
    rk_buffer_free(&flags);
}

Test(settings, defaults) {
    rk_settings settings = rk_settings_default();
    cr_assert(!settings.enabled && settings.exec);
    cr_assert_eq(settings.cpu_millicores, 500);
    cr_assert_eq(settings.restart_delay_ms, 0);
    expect_flags(&settings, "");
}

Test(settings, annotations_become_flags_and_zero_is_a_value) {
    rk_settings settings = rk_settings_default();
    annotate(&settings, "workers", " 1024");
    annotate(&settings, "memory", "1.5 GiB");
    annotate(&settings, "rejoin-timeout", "0");
    annotate(&settings, "heartbeat-timeout", "61.5");
    annotate(&settings, "replicas", "0");
    annotate(&settings, "job", " Run_7.b ");
    cr_assert_str_eq(settings.job, "Run_7.b");
    expect_flags(&settings, "--workers=1024 --memory=1536Mi --rejoin-timeout=0s "
                            "--heartbeat-timeout=1m1s500ms --replicas=0 ");
}

Test(settings, a_refusal_names_key_value_and_remedy) {
    cr_assert_str_eq(refusal(RK_IN_ANNOTATION, "workers", "0"),
                     "reknit.dev/workers=\"0\": use a whole number from 1 to 1024");
    cr_assert_str_eq(refusal(RK_IN_RUN, "memory", "512"), "--memory=\"512\": use at least 64Mi");
    cr_assert_str_eq(refusal(RK_IN_SIDECAR, "heartbeat-timeout", "99ms"),
                     "--heartbeat-timeout=\"99ms\": use at least 100ms");
    cr_assert_str_eq(refusal(RK_IN_RUN, "log-format", "xml"),
                     "--log-format=\"xml\": use text or json");
    cr_assert(strstr(refusal(RK_IN_ANNOTATION, "job", "a/b"), "letters, digits"));
    cr_assert(strstr(refusal(RK_IN_ANNOTATION, "job", " "), "1 to 63"));
}

Test(settings, a_refusal_changes_nothing) {
    rk_settings settings = rk_settings_default();
    cr_assert_eq(rk_settings_set(&settings, RK_IN_RUN, "memory", "1Ki", &error), REKNIT_INVALID);
    cr_assert_eq(settings.memory_bytes, 2ULL << 30);
}

Test(settings, a_huge_value_leaves_room_for_the_remedy) {
    char value[5000] = "";
    memset(value, 'x', sizeof value - 1);
    cr_assert(strstr(refusal(RK_IN_ANNOTATION, "job", value), "x...\": use a name"));
    cr_assert(strstr(refusal(RK_IN_ANNOTATION, value, value), "unknown setting"));
}

Test(settings, unknown_keys_get_a_suggestion) {
    cr_assert_str_eq(refusal(RK_IN_ANNOTATION, "enable", "true"),
                     "reknit.dev/enable=\"true\": unknown setting; did you mean "
                     "reknit.dev/enabled?");
    cr_assert(strstr(refusal(RK_IN_RUN, "rejoinTimeout", "1"), "did you mean --rejoin-timeout?"));
    cr_assert(strstr(refusal(RK_IN_ANNOTATION, "zzz", "1"), "use one of enabled, workers, min"));
}

Test(settings, each_is_known_only_in_its_places) {
    cr_assert(strstr(refusal(RK_IN_ANNOTATION, "log-format", "json"), "unknown setting"));
    cr_assert(strstr(refusal(RK_IN_SIDECAR, "restart-delay", "1s"), "unknown setting"));

    char *help = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&help, &length);
    rk_settings_print_flags(RK_IN_RUN, out);
    fclose(out);
    cr_assert(strstr(help, "--restart-delay TIME") && strstr(help, "(default 30m)"));
    cr_assert_not(strstr(help, "--cpu"));
    free(help);
}

Test(settings, those_for_preemption_reach_the_sidecar_once_they_are_given) {
    rk_settings settings = rk_settings_default();
    cr_assert(settings.min_workers == 0 && settings.shrink_after_ms == 0);
    cr_assert_eq(settings.checkpoint_every_ms, 300000);
    annotate(&settings, "min-workers", "2");
    annotate(&settings, "shrink-after", "90");
    annotate(&settings, "checkpoint-dir", " /data/run 7 ");
    annotate(&settings, "checkpoint-every", "0");
    annotate(&settings, "cloud-notices", "False");
    annotate(&settings, "cloud-notices", " AWS");
    annotate(&settings, "verify-replay", "yes");
    annotate(&settings, "trace", "True");
    expect_flags(
        &settings,
        "--min-workers=2 --shrink-after=1m30s --checkpoint-dir=/data/run 7 --checkpoint-every=0s "
        "--cloud-notices=aws --verify-replay=true --trace=true ");
    cr_assert(strstr(refusal(RK_IN_RUN, "transport", "gloo"), "use auto, nccl or staged"));
    cr_assert(strstr(refusal(RK_IN_RUN, "cloud-notices", "true"), "use off, aws, gcp or azure"));
}

Test(settings, encrypt_also_takes_yes_and_no) {
    rk_settings settings = rk_settings_default();
    cr_assert_eq(settings.encryption, RK_ENCRYPT_AUTO);
    annotate(&settings, "encrypt", "False");
    expect_flags(&settings, "--encrypt=never ");
    annotate(&settings, "encrypt", "true");
    expect_flags(&settings, "--encrypt=always ");
    cr_assert(strstr(refusal(RK_IN_RUN, "encrypt", "tls"), "use auto, always or never"));
}

Test(settings, only_a_flag_takes_a_relative_path) {
    rk_settings settings = rk_settings_default();
    cr_assert_eq(rk_settings_set(&settings, RK_IN_RUN, "checkpoint-dir", "out", &error), REKNIT_OK);
    cr_assert_str_eq(settings.checkpoint_dir, "out");
    cr_assert(strstr(refusal(RK_IN_ANNOTATION, "checkpoint-dir", "out"), "an absolute path"));
    cr_assert(strstr(refusal(RK_IN_RUN, "checkpoint-dir", " "), "1 to 1023 bytes"));
}

Test(settings, min_workers_is_from_one_to_workers) {
    cr_assert(strstr(refusal(RK_IN_RUN, "min-workers", "0"), "from 1 to"));
    rk_settings settings = rk_settings_default();
    annotate(&settings, "min-workers", "4");
    cr_assert_eq(rk_settings_check(&settings, RK_IN_RUN, &error), REKNIT_OK);
    annotate(&settings, "workers", "4");
    cr_assert_eq(rk_settings_check(&settings, RK_IN_RUN, &error), REKNIT_OK);
    annotate(&settings, "workers", "3");
    cr_assert_eq(rk_settings_check(&settings, RK_IN_RUN, &error), REKNIT_INVALID);
    cr_assert_str_eq(error.text,
                     "--min-workers=\"4\": use at most the number of workers, which is 3");
}

Test(settings, processes_are_bounded_alone_and_with_the_workers) {
    cr_assert(strstr(refusal(RK_IN_RUN, "processes", "0"), "from 1 to 64"));
    cr_assert(strstr(refusal(RK_IN_ANNOTATION, "processes", "65"), "from 1 to 64"));
    rk_settings settings = rk_settings_default();
    annotate(&settings, "workers", "1024");
    annotate(&settings, "processes", "8");
    cr_assert_eq(rk_settings_check(&settings, RK_IN_RUN, &error), REKNIT_OK);
    annotate(&settings, "processes", "9");
    cr_assert_eq(rk_settings_check(&settings, RK_IN_RUN, &error), REKNIT_INVALID);
    cr_assert(strstr(error.text, "with 1024 workers use at most 8"));
}
