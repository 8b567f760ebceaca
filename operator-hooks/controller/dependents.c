#include "controller/dependents.h"

#include "common/edit.h"
#include "common/owners.h"
#include "net/credentials.h"

static cJSON *new_dependent(const cJSON *ring, const rk_kind *kind, const char *name) {
    cJSON *object = rk_new_object(kind, name);
    cJSON *metadata = rk_edit_object(object, "metadata");
    rk_json_put_text(rk_json_put_object(metadata, "labels"), RK_RING_LABEL,
                     rk_json_text(ring, "metadata.name"));
    cJSON *owners = rk_json_put_array(metadata, "ownerReferences");
    if (rk_ring_owns_dependents(ring)) {
        rk_owners_add_object(owners, &RK_RING, ring);
        rk_json_put_bool(owners->child, "blockOwnerDeletion", true);
    } else {
        rk_owners_add(owners, rk_json_get(ring, "metadata.ownerReferences")->child);
    }
    return object;
}

reknit_status rk_ring_secret(const cJSON *ring, cJSON **secret, rk_error *error) {
    rk_credentials credentials;
    RK_TRY(rk_credentials_create(&credentials, error));
    *secret = new_dependent(ring, &RK_SECRET, rk_json_text(ring, "spec.secretName"));
    rk_json_put_bool(*secret, "immutable", true);
    cJSON *data = rk_json_put_object(*secret, "data");
    rk_put_base64(data, RK_CERTIFICATE_FILE, credentials.certificate.data,
                  credentials.certificate.length);
    rk_put_base64(data, RK_PRIVATE_KEY_FILE, credentials.private_key.data,
                  credentials.private_key.length);
    rk_put_base64(data, RK_LINK_KEY_FILE, credentials.link_key, sizeof credentials.link_key);
    rk_credentials_free(&credentials);
    return REKNIT_OK;
}

static cJSON *allow(cJSON *role, const char *group, const char *resource,
                    const char *const *verbs) {
    cJSON *rule = rk_json_put_object(rk_edit_array(role, "rules"), NULL);
    rk_put_texts(rule, "apiGroups", RK_TEXTS(group));
    rk_put_texts(rule, "resources", RK_TEXTS(resource));
    rk_put_texts(rule, "verbs", verbs);
    return rule;
}

cJSON *rk_ring_role(const cJSON *ring) {
    cJSON *role = new_dependent(ring, &RK_ROLE, rk_json_text(ring, "spec.secretName"));
    const char *const *own = RK_TEXTS(rk_json_text(ring, "metadata.name"));
    rk_put_texts(allow(role, "reknit.dev", "rings", RK_TEXTS("get", "list", "watch")),
                 "resourceNames", own);
    rk_put_texts(allow(role, "reknit.dev", "rings/status", RK_TEXTS("update")), "resourceNames",
                 own);
    /* RBAC cannot confine a listing to a label, nor a creation to a name. */
    allow(role, "", "pods", RK_TEXTS("list", "watch"));
    allow(role, "", "events", RK_TEXTS("create"));
    return role;
}

cJSON *rk_ring_account(const cJSON *ring) {
    cJSON *account =
        new_dependent(ring, &RK_SERVICE_ACCOUNT, rk_json_text(ring, "spec.secretName"));
    rk_json_put_bool(account, "automountServiceAccountToken", false);
    return account;
}

/* A projected token is always for the pod's own account, which the trainer and other pods share. */
cJSON *rk_ring_token(const cJSON *ring) {
    cJSON *secret = new_dependent(ring, &RK_SECRET, rk_ring_token_name(ring).text);
    rk_json_put_text(secret, "type", "kubernetes.io/service-account-token");
    rk_json_put_text(rk_edit_object(rk_edit_object(secret, "metadata"), "annotations"),
                     "kubernetes.io/service-account.name", rk_json_text(ring, "spec.secretName"));
    return secret;
}

cJSON *rk_ring_role_binding(const cJSON *ring) {
    const char *name = rk_json_text(ring, "spec.secretName");
    cJSON *binding = new_dependent(ring, &RK_ROLE_BINDING, name);
    cJSON *role = rk_json_put_object(binding, "roleRef");
    rk_json_put_text(role, "apiGroup", "rbac.authorization.k8s.io");
    rk_json_put_text(role, "kind", RK_ROLE.kind);
    rk_json_put_text(role, "name", name);

    cJSON *subject = rk_edit_named(binding, "subjects", name);
    rk_json_put_text(subject, "kind", "ServiceAccount");
    rk_json_put_text(subject, "namespace", rk_json_text(ring, "metadata.namespace"));
    return binding;
}

/* Kubernetes allows only a whole `minAvailable` for pods whose owner cannot be scaled. */
cJSON *rk_ring_disruption_budget(const cJSON *ring) {
    cJSON *budget =
        new_dependent(ring, &RK_DISRUPTION_BUDGET, rk_json_text(ring, "spec.secretName"));
    cJSON *spec = rk_json_put_object(budget, "spec");
    rk_json_put_integer(spec, "minAvailable", RK_MAX((int64_t)rk_ring_min_workers(ring) - 1, 1));
    rk_json_put_text(rk_json_put_object(rk_json_put_object(spec, "selector"), "matchLabels"),
                     RK_RING_LABEL, rk_json_text(ring, "metadata.name"));
    return budget;
}
