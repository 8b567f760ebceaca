#include "sim/notices.h"

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/pod.h"
#include "sim/sidecar.h"
#include "sim/store.h"

static void tell_sidecar(const sim_event *event) {
    sim_process *process = event->process;
    rk_member_notice(process->control.member, &process->pod->warning.notice);
    sim_sidecar_wake(process);
}

static void spread(sim_pod *pod) {
    if (pod->warning.told && pod->process) {
        sim_after(0, (sim_event){.run = tell_sidecar, .process = pod->process});
    }
    sim_store_pods_changed();
}

static void give(sim_pod *pod, rk_notice notice) {
    sim_warning *warning = &pod->warning;
    bool listed = !pod->process || sim_one_in(2);
    warning->notice = notice;
    warning->ever = true;
    sim_truth.notices++;
    warning->told |= !listed || sim_one_in(2);
    if (listed || sim_now < warning->listed_until) {
        warning->listed_from = sim_now < warning->listed_until ? warning->listed_from : sim_now;
        warning->listed_until = INT64_MAX;
        warning->listed = notice;
    }
    spread(pod);
}

static void take_away(const sim_event *event) {
    sim_pod *pod = event->item;
    if (!pod->gone && pod->warning.notice.deadline_ms == sim_now) {
        SIM_TRACE("cluster", "takes pod-%u away", pod->number);
        sim_check_deadline(pod);
        sim_truth_disturb(0);
        sim_pod_delete(pod);
    }
}

void sim_notice_with_deadline(sim_pod *pod, int64_t time) {
    if (pod->gone || pod->warning.terminating) {
        return;
    }
    pod->warning.terminating = true;
    give(pod, (rk_notice){"deletion", sim_now + time});
    sim_after(time, (sim_event){.run = take_away, .item = pod});
    if (sim_one_in(2)) {
        sim_pod_replace(pod); /* as a Job does, where a StatefulSet waits */
    }
}

void sim_notice_warn(sim_pod *pod) {
    if (!pod->gone && !pod->warning.terminating) {
        give(pod, (rk_notice){.source = "taint"});
    }
}

/* The event's number is the deadline of the notice that is meant. */
static void withdraw(const sim_event *event) {
    sim_pod *pod = event->item;
    sim_warning *warning = &pod->warning;
    if (!pod->gone && warning->notice.deadline_ms == (int64_t)event->number) {
        SIM_TRACE("cluster", "withdraws the notice of pod-%u", pod->number);
        sim_cover("notice withdrawn");
        warning->notice = (rk_notice){0};
        warning->listed_until = RK_MIN(warning->listed_until, sim_now);
        spread(pod);
    }
}

void sim_notice_withdraw(sim_pod *pod, int64_t delay) {
    sim_after(delay, (sim_event){.run = withdraw,
                                 .item = pod,
                                 .number = (uint64_t)pod->warning.notice.deadline_ms});
}

rk_notice sim_notice_listed(const sim_pod *pod, int64_t as_of) {
    const sim_warning *warning = &pod->warning;
    bool shown = warning->listed_from <= as_of && as_of < warning->listed_until;
    return shown ? warning->listed : (rk_notice){0};
}

void sim_notice_heed(sim_process *process) {
    sim_warning *warning = &process->pod->warning;
    if (process->data.view.notice.deadline_ms != 0 &&
        rk_recovery_may_leave(&process->data.recovery) &&
        process->data.recovery.role != RK_ROLE_UNDERSTUDY && !warning->heeded) {
        warning->heeded = true;
        sim_pod_delete_after(process->pod, sim_delay(50, sim_job.timeout));
    }
}
