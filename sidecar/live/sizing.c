#include "live/sizing.h"

#include "base/text.h"
#include "config/values.h"

#define MIB ((uint64_t)1 << 20)

uint64_t rk_sizing_spare(const rk_live_context *context) {
    uint64_t budget = context->journal->arena.budget;
    return budget - RK_MIN(rk_journal_fixed_bytes(context->journal), budget);
}

static uint64_t needed(const rk_live_context *context, const rk_lent_sizes *sizes, uint64_t budget,
                       uint32_t images) {
    const rk_recovery *recovery = context->recovery;
    uint64_t bytes = rk_memory_with_previous(budget, sizes, recovery->workers, recovery->processes);
    /* An image leaves room for a step's results, which are about as large as the previous bytes. */
    return images == 0 ? bytes : bytes + sizes->previous + images * sizes->image;
}

bool rk_sizing_fits_images(const rk_live_context *context, const rk_lent_sizes *sizes,
                           uint32_t images) {
    return needed(context, sizes, context->journal->arena.budget, images) <=
           rk_sizing_spare(context);
}

/* The working memory grows with the setting, up to a bound. */
static rk_short_text setting_for(const rk_live_context *context, const rk_lent_sizes *sizes,
                                 uint32_t images) {
    uint64_t budget = 0;
    uint64_t fixed = rk_journal_fixed_bytes(context->journal);
    for (uint64_t more;
         (more = needed(context, sizes, budget, images) + fixed + 4 * MIB) > budget;) {
        budget = more + MIB;
    }
    uint64_t unit = 16 * MIB;
    return rk_size_quantity((rk_journal_setting_for(budget) / unit + 1) * unit);
}

static bool differs_much(uint64_t a, uint64_t b) {
    return RK_MAX(a, b) - RK_MIN(a, b) > RK_MAX(a, b) / 10;
}

void rk_sizing_log(const rk_live_context *context, const rk_lent_sizes *sizes,
                   rk_lent_sizes *logged, rk_events *events) {
    if (!differs_much(sizes->image, logged->image) &&
        !differs_much(sizes->previous, logged->previous)) {
        return;
    }
    *logged = *sizes;
    bool previous_fits = rk_sizing_fits_images(context, sizes, 0);
    bool image_fits = sizes->partial == 0 && rk_sizing_fits_images(context, sizes, 1);
    bool has_directory = context->roster->policy.has_checkpoint_dir;
    rk_short_text for_previous = setting_for(context, sizes, 0);
    rk_short_text for_all = setting_for(context, sizes, 1);
    char advice[400] = "";
    if (!previous_fits) {
        rk_text_append(advice, sizeof advice,
                       " The previous weights do not fit, so a rank that is lost after an "
                       "optimizer's step repeats its forward pass on the newer weights. A memory "
                       "setting of %s would make that exact.",
                       for_previous.text);
    }
    if (sizes->partial > 0) {
        rk_text_append(
            advice, sizeof advice,
            " Some of it is on only some ranks, so only its full checkpoints can be saved.");
    } else if (!image_fits) {
        rk_text_append(advice, sizeof advice,
                       " A copy of all of it needs a memory setting of %s. Without one, the loss "
                       "of every trainer at once %s.",
                       for_all.text,
                       has_directory ? "goes back to checkpoint-dir" : "ends the job");
    }
    bool is_safe = previous_fits && (image_fits || has_directory);
    rk_emit(events, is_safe ? RK_INFO : RK_WARN, "state_kept",
            RK_FIELDS(RK_NUMBER("slot", context->recovery->slot), RK_TEXT("mode", "live"),
                      RK_NUMBER("lent_bytes", sizes->image + sizes->partial),
                      RK_NUMBER("previous_kept", previous_fits),
                      RK_NUMBER("image_kept", image_fits),
                      RK_TEXT("memory_for_previous", for_previous.text),
                      RK_TEXT("memory_for_all", for_all.text)),
            "The job has live state: %s, of which %s is frozen, stay in the trainers until a rank "
            "is lost.%s",
            rk_text_bytes(sizes->image + sizes->partial).text, rk_text_bytes(sizes->frozen).text,
            advice);
}
