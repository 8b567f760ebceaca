/* Its ranks' lent weights drift apart after the first boundary. */
#include <stdlib.h>

#include "reknit.h"

static void must(reknit_status status) {
    if (status != REKNIT_OK) {
        exit(reknit_exit_code(status));
    }
}

int main(void) {
    reknit_world *world = NULL;
    int weights = 0;
    reknit_region region = {.name = "weights", .address = &weights, .size = sizeof weights};
    reknit_state state = {.struct_size = sizeof state};
    must(reknit_init(&world, NULL));
    must(reknit_load_checkpoint(&state, world, NULL));
    must(reknit_lend(&region, 1, world));
    while (state.step < 3) {
        state.step++;
        must(reknit_boundary(&state, world, NULL));
        weights += reknit_rank(world);
    }
    must(reknit_finalize(world, NULL));
    reknit_close(world);
    return 0;
}
