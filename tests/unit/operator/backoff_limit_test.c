#include "common/backoff_limit.h"

#include <criterion/criterion.h>

#include "support.h"

#define INDEXED(policy)                                                                            \
    "'completionMode':'Indexed','completions':4,'template':{'spec':{'restartPolicy':'" policy "'}" \
    "},"

Test(backoff_limit, is_lifted_and_the_users_own_is_kept) {
    const struct {
        const char *spec;
        int64_t per_index;
        int64_t wanted;
    } cases[] = {
        {"'backoffLimit':0", -1, 0},
        {INDEXED("OnFailure") "'backoffLimit':6", -1, 6},
        {INDEXED("Never") "'backoffLimit':6", INT32_MAX, 6},
        {INDEXED("Never") "'backoffLimit':2147483647,'backoffLimitPerIndex':2", INT32_MAX, 8},
        {INDEXED("Never") "'backoffLimit':2147483647,'backoffLimitPerIndex':50", 50, INT32_MAX},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cJSON *job = json("{'spec':{%s}}", cases[i].spec);
        for (int call = 0; call < 2; call++) {
            rk_backoff_limit_lift(job, NULL);
            cr_assert_eq(rk_json_integer(job, "spec.backoffLimit", 0), INT32_MAX);
            cr_assert_eq(rk_json_integer(job, "spec.backoffLimitPerIndex", -1), cases[i].per_index,
                         "%zu", i);
            cr_assert_eq(rk_backoff_limit_wanted(job), cases[i].wanted, "%zu", i);
        }
    }
}

Test(backoff_limit, an_update_never_changes_the_stored_limit_per_index) {
    const char *manifest = INDEXED("Never") "'backoffLimit':3,'backoffLimitPerIndex':1";
    cJSON *stored = json("{'spec':{%s}}", manifest);
    cJSON *again = json("{'spec':{%s}}", manifest);
    rk_backoff_limit_lift(again, stored);
    cr_assert_eq(rk_json_integer(again, "spec.backoffLimitPerIndex", -1), 1);

    rk_backoff_limit_lift(stored, NULL);
    rk_backoff_limit_lift(again, stored);
    expect_json(again, stored);
}
