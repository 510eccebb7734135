// Finds the torques that swing a pendulum up. The whole optimization is one call.
#include "pendulum.h"

#include <math.h>

enum { STEP_COUNT = 200, MAX_ITERATIONS = 5000, PRINT_INTERVAL = 20 };

int main(void) {
    static float controls[STEP_COUNT], states[STEP_COUNT][2];
    for (int step = 0; step < STEP_COUNT; step++)
        controls[step] = 0.1F;
    int64_t iteration_count;
    if (pendulum_optimize(NULL, STEP_COUNT, controls, MAX_ITERATIONS, states[0], &iteration_count) != TDSL_OK) {
        fprintf(stderr, "%s\n", tdsl_message(NULL));
        return 1;
    }
    for (int step = PRINT_INTERVAL - 1; step < STEP_COUNT; step += PRINT_INTERVAL)
        printf("step %3d: angle %6.2f, velocity %6.2f\n", step + 1, states[step][0], states[step][1]);
    printf("after %d iterations, the pendulum ends %.3f radians from upright\n", (int)iteration_count,
           fabs(fabsf(states[STEP_COUNT - 1][0]) - acos(-1)));
    return iteration_count == MAX_ITERATIONS;
}
