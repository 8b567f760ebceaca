/* Gets a lost pod replaced at once. The Job controller counts a pod as a failure, and waits longer
 * after each, only while the pod has its tracking finalizer. So that is removed from a lost pod, as
 * the Job controller itself does when it scales down. */
#pragma once

#include "controller/pass.h"
#include "controller/taints.h"

/* Whether the pod has ended with an error of its own, and was not taken away. */
bool rk_pod_failed_by_itself(const cJSON *pod);

/* Removes the finalizer if the pod is being deleted, was preempted or went down with its node. */
REKNIT_MUST_USE reknit_status rk_release_if_lost(const rk_api *api, const cJSON *pod,
                                                 rk_error *error);

/* Deletes a pod without waiting for its kubelet, and without counting a failure. */
REKNIT_MUST_USE reknit_status rk_replace_pod(const rk_pass *pass, const cJSON *pod, const char *why,
                                             rk_error *error);

/* Replaces the pods that both Kubernetes and the job have given up: their node is `unreachable`,
 * and they hold no slot or are being deleted. If one still runs, the roster keeps it out. */
REKNIT_MUST_USE reknit_status rk_replace_unreachable_pods(rk_pass *pass, rk_taints *unreachable,
                                                          rk_error *error);
