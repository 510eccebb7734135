// A cube of atoms collapses into a droplet. The forces are right if the total energy stays as it was.
#include "atoms.h"

#include <math.h>
#include <stdlib.h>

enum { SIDE = 5, ATOMS = SIDE * SIDE * SIDE, STEPS = 2000 };

static double position[ATOMS * 3], velocity[ATOMS * 3];

static void check(tdsl_status status) {
    if (status != TDSL_OK) {
        fprintf(stderr, "%s\n", tdsl_message(NULL));
        exit(1);
    }
}

static double report(int step) {
    double kinetic, potential;
    check(atoms_energies(NULL, ATOMS, position, velocity, &kinetic, &potential));
    printf("step %4d: kinetic %8.3f + potential %8.3f = %8.3f\n", step, kinetic, potential, kinetic + potential);
    return kinetic + potential;
}

int main(void) {
    for (int atom = 0; atom < ATOMS; atom++) {
        for (int axis = 0, rest = atom; axis < 3; axis++, rest /= SIDE)
            position[3 * atom + axis] = 1.2 * (rest % SIDE);
    }
    double first = report(0), last = first;
    for (int step = 1; step <= STEPS; step++) {
        check(atoms_step(NULL, ATOMS, position, velocity, 0.002));
        if (step % 500 == 0)
            last = report(step);
    }
    double drift = fabs(last / first - 1);
    printf("the energy drifted by %.4f%%\n", 100 * drift);
    return drift < 1e-3 ? 0 : 1;
}
