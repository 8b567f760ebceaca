#include "controller/dependents.h"

#include "common/edit.h"
#include "common/owners.h"
#include "net/credentials.h"

/* It belongs to the Ring's workload. Where owners come and go, it belongs to the Ring itself. */
static cJSON *new_dependent(const cJSON *ring, const rk_kind *kind, const char *name) {
    cJSON *object = rk_new_object(kind, name);
    cJSON *metadata = rk_edit_object(object, "metadata");
    rk_json_put_text(rk_json_put_object(metadata, "labels"), RK_RING_LABEL,
                     rk_json_text(ring, "metadata.name"));
    cJSON *owners = rk_json_put_array(metadata, "ownerReferences");
    const cJSON *workload = cJSON_GetArrayItem(rk_json_get(ring, "metadata.ownerReferences"), 0);
    if (workload && !rk_json_get(ring, "spec.job") && !rk_json_get(ring, "spec.revision")) {
        rk_owners_add(owners, workload);
    } else {
        rk_owners_add_object(owners, &RK_RING, ring);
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

/* One for each account, so that none is ever changed, and two operators cannot undo each other. */
cJSON *rk_ring_role_binding(const cJSON *ring, const char *service_account) {
    const char *role_name = rk_json_text(ring, "spec.secretName");
    rk_buffer name = {0};
    rk_put_format(&name, "%s-%s", role_name, rk_name_of("", service_account).text);
    cJSON *binding = new_dependent(ring, &RK_ROLE_BINDING, rk_buffer_text(&name));
    rk_buffer_free(&name);

    cJSON *role = rk_json_put_object(binding, "roleRef");
    rk_json_put_text(role, "apiGroup", "rbac.authorization.k8s.io");
    rk_json_put_text(role, "kind", RK_ROLE.kind);
    rk_json_put_text(role, "name", role_name);

    cJSON *subject = rk_edit_named(binding, "subjects", service_account);
    rk_json_put_text(subject, "kind", "ServiceAccount");
    rk_json_put_text(subject, "namespace", rk_json_text(ring, "metadata.namespace"));
    return binding;
}
