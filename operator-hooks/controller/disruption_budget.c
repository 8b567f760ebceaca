#include "controller/disruption_budget.h"

#include "common/edit.h"
#include "controller/dependents.h"

static bool meets(const cJSON *labels, const cJSON *expression) {
    const char *value =
        cJSON_GetStringValue(rk_json_member(labels, rk_json_text(expression, "key")));
    bool listed = value && rk_has_text(rk_json_member(expression, "values"), value);
    if (rk_json_is(expression, "operator", "In")) {
        return listed;
    }
    if (rk_json_is(expression, "operator", "NotIn")) {
        return !listed;
    }
    return rk_json_is(expression, "operator", "Exists") == (value != NULL);
}

/* An empty selector takes every pod, and a missing one none. */
static bool selects(const cJSON *selector, const cJSON *pod) {
    const cJSON *labels = rk_json_get(pod, "metadata.labels");
    const cJSON *wanted = rk_json_member(selector, "matchLabels");
    const cJSON *expressions = rk_json_member(selector, "matchExpressions");
    bool selected = cJSON_IsObject(selector);
    const cJSON *term = NULL;
    cJSON_ArrayForEach(term, wanted) {
        selected = selected && rk_json_equal(term, rk_json_member(labels, term->string));
    }
    cJSON_ArrayForEach(term, expressions) {
        selected = selected && meets(labels, term);
    }
    return selected;
}

static bool selects_any(const cJSON *budget, const cJSON *pods) {
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pods) {
        if (selects(rk_json_get(budget, "spec.selector"), pod)) {
            return true;
        }
    }
    return false;
}

reknit_status rk_reconcile_disruption_budget(const rk_pass *pass, rk_error *error) {
    if (rk_json_integer(pass->ring, "spec.workers", 0) < 2) {
        return REKNIT_OK;
    }
    cJSON *budgets = NULL;
    RK_TRY(rk_api_list(pass->api, &RK_DISRUPTION_BUDGET, NULL, NULL, &budgets, error));
    bool wanted = !rk_ring_ended(pass->ring);
    const cJSON *own = NULL;
    const cJSON *budget = NULL;
    cJSON_ArrayForEach(budget, budgets) {
        if (rk_json_is(budget, "metadata.name", rk_json_text(pass->ring, "spec.secretName")) &&
            rk_label_of(budget, RK_RING_LABEL)[0]) {
            own = budget;
        } else if (selects_any(budget, pass->pods)) {
            wanted = false;
        }
    }
    reknit_status status = REKNIT_OK;
    if (own && !wanted) {
        status = rk_api_delete(pass->api, &RK_DISRUPTION_BUDGET, own, error);
    } else if (!own && wanted && rk_pass_has_live_pods(pass)) {
        status = rk_pass_create(pass, &RK_DISRUPTION_BUDGET, rk_ring_disruption_budget(pass->ring),
                                error);
    }
    cJSON_Delete(budgets);
    return status;
}
