/* Clusters Fisher's irises with k-means, from the iris.csv that scikit-learn ships:
 *
 *     reknit run -n 3 -- build/examples/kmeans .../sklearn/datasets/data/iris.csv
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <reknit.h>

enum {
    FEATURES = 4,
    CLUSTERS = 3,
    MAX_ROWS = 1000,
    STEPS = 20
};

static reknit_world *world;
static double rows[MAX_ROWS][FEATURES];
static double centers[CLUSTERS][FEATURES];

static void check(reknit_status status) {
    if (status != REKNIT_OK) {
        fprintf(stderr, "kmeans: %s\n", reknit_error(world));
        exit(reknit_exit_code(status));
    }
}

/* Returns false for a line that does not start with a row, such as the heading. */
static bool parse_row(const char *line, double *row) {
    for (int i = 0; i < FEATURES; i++) {
        char *end;
        row[i] = strtod(line, &end);
        if (end == line || *end != ',') {
            return false;
        }
        line = end + 1;
    }
    return true;
}

/* Returns 0 for a file that cannot be read. */
static int read_rows(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) {
        return 0;
    }
    int count = 0;
    char line[256];
    while (count < MAX_ROWS && fgets(line, sizeof line, file)) {
        count += parse_row(line, rows[count]);
    }
    fclose(file);
    return count;
}

static int nearest_center(const double *row) {
    double distances[CLUSTERS] = {0};
    int nearest = 0;
    for (int k = 0; k < CLUSTERS; k++) {
        for (int i = 0; i < FEATURES; i++) {
            distances[k] += (row[i] - centers[k][i]) * (row[i] - centers[k][i]);
        }
        nearest = distances[k] < distances[nearest] ? k : nearest;
    }
    return nearest;
}

/* Each rank sums its share of the rows. The last column counts them. */
static void move_centers(int count) {
    double sums[CLUSTERS][FEATURES + 1] = {{0}};
    for (int row = reknit_rank(world); row < count; row += reknit_size(world)) {
        double *sum = sums[nearest_center(rows[row])];
        for (int i = 0; i < FEATURES; i++) {
            sum[i] += rows[row][i];
        }
        sum[FEATURES]++;
    }
    size_t length = sizeof sums / sizeof(double);
    check(reknit_allreduce(sums, sums, length, REKNIT_FLOAT64, REKNIT_SUM, world, NULL));
    for (int k = 0; k < CLUSTERS; k++) {
        for (int i = 0; i < FEATURES && sums[k][FEATURES] > 0; i++) {
            centers[k][i] = sums[k][i] / sums[k][FEATURES];
        }
    }
}

int main(int argc, char **argv) {
    int count = argc == 2 ? read_rows(argv[1]) : 0;
    if (count < CLUSTERS || count == MAX_ROWS) {
        fprintf(stderr, "usage: kmeans iris.csv, a file of %d to %d rows\n", CLUSTERS,
                MAX_ROWS - 1);
        return 2;
    }
    check(reknit_init(&world, NULL));

    for (int k = 0; k < CLUSTERS; k++) {
        memcpy(centers[k], rows[k * count / CLUSTERS], sizeof centers[k]);
    }
    reknit_state state = {.struct_size = sizeof state};
    check(reknit_load_checkpoint(&state, world, NULL));
    if (state.shared) {
        memcpy(centers, state.shared, sizeof centers);
    }

    state.shared = centers;
    state.shared_size = sizeof centers;
    while (state.step < STEPS) {
        move_centers(count);
        state.step++;
        check(reknit_checkpoint(&state, world, NULL));
    }

    for (int k = 0; k < CLUSTERS && reknit_rank(world) == 0; k++) {
        const double *center = centers[k];
        printf("center %.3f %.3f %.3f %.3f\n", center[0], center[1], center[2], center[3]);
    }
    fflush(stdout);
    check(reknit_finalize(world, NULL));
    reknit_close(world);
    return 0;
}
