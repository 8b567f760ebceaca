#pragma once

#include "daemon/herald.h"
#include "protocol/standing.h"

/* Announces how one view differs from the one before it. */
void rk_story_tell(rk_herald *herald, const rk_view *before, const rk_view *after,
                   uint32_t processes);
