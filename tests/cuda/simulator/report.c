// The table of the launches' counters, with a roofline estimate of their time on an H100.
#include "tests/cuda/simulator/counters.h"
#include "tests/cuda/simulator/driver.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// Published rates of the whole GPU, for each microsecond.
static const double COPY_BYTE_RATE = 3.0e6, TENSOR_FLOP_RATE = 989e6;
static const double CYCLE_RATE = 1755.0 * MULTIPROCESSOR_COUNT, INSTRUCTIONS_PER_CYCLE = 4;
static const double LAUNCH_MICROSECONDS = 1.3;

static struct {
    bool is_enabled;
    int count;
    LaunchCounts *launches;
} report; // the driver's lock guards it

bool is_counting_enabled(void) {
    return report.is_enabled;
}

static void add_counts(LaunchCounts *sum, const LaunchCounts *counts) {
    sum->launch_count += counts->launch_count;
    sum->requested_sectors += counts->requested_sectors;
    sum->moved_sectors += counts->moved_sectors;
    sum->shared_wavefronts += counts->shared_wavefronts;
    sum->load_conflicts += counts->load_conflicts;
    sum->store_conflicts += counts->store_conflicts;
    sum->tensor_instructions += counts->tensor_instructions;
    sum->tensor_flops += counts->tensor_flops;
    sum->other_instructions += counts->other_instructions;
}

void record_launch(LaunchCounts counts) {
    for (int i = 0; i < report.count; i++) {
        LaunchCounts *other = &report.launches[i];
        if (strcmp(other->name, counts.name) == 0 && other->block_count == counts.block_count &&
            other->shared_bytes == counts.shared_bytes) {
            add_counts(other, &counts);
            return;
        }
    }
    report.launches = resize_memory(report.launches, (report.count + 1) * sizeof counts);
    counts.name = strdup(counts.name);
    if (!counts.name)
        abort();
    report.launches[report.count++] = counts;
}

// The time of the busiest resource, on the multiprocessors that have a block.
static double estimate_microseconds(const LaunchCounts *counts) {
    double memory = (double)counts->moved_sectors * SECTOR_BYTES / COPY_BYTE_RATE;
    double tensor = (double)counts->tensor_flops / TENSOR_FLOP_RATE;
    double issue = (double)(counts->other_instructions + counts->tensor_instructions) / INSTRUCTIONS_PER_CYCLE;
    double busiest = fmax(fmax(memory, tensor), fmax(issue, (double)counts->shared_wavefronts) / CYCLE_RATE);
    double active_fraction = fmin(1, (double)counts->block_count / MULTIPROCESSOR_COUNT);
    return busiest / active_fraction + LAUNCH_MICROSECONDS * (double)counts->launch_count;
}

// The fraction of the GPU's thread slots that the grid fills.
static double compute_occupancy(const LaunchCounts *counts) {
    double resident_count =
        fmin((double)counts->resident_block_count, (double)counts->block_count / MULTIPROCESSOR_COUNT);
    return resident_count * (double)counts->thread_count / MAX_RESIDENT_THREADS;
}

static void print_row(FILE *file, int name_width, const LaunchCounts *counts, double microseconds) {
    fprintf(file, "%-*s %8ld ", name_width, counts->name, counts->launch_count);
    if (counts->block_count)
        fprintf(file, "%7ld %7ld %8.0f%% ", counts->block_count, counts->thread_count, 100 * compute_occupancy(counts));
    else
        fprintf(file, "%7s %7s %9s ", "-", "-", "-");
    fprintf(file, "%10ld %10ld %9ld %9ld %9ld %12ld %11ld %9.1f\n", counts->requested_sectors, counts->moved_sectors,
            counts->load_conflicts, counts->store_conflicts, counts->tensor_instructions, counts->tensor_flops,
            counts->other_instructions, microseconds);
}

void simulator_start_counting(void) {
    LOCKED;
    report.is_enabled = true;
}

void simulator_print_counts(FILE *file) {
    LOCKED;
    LaunchCounts total = {.name = "total"};
    double total_microseconds = 0;
    int name_width = (int)strlen("kernel");
    for (int i = 0; i < report.count; i++)
        name_width = (int)fmax(name_width, (double)strlen(report.launches[i].name));
    fprintf(file, "%*s %21s %19s %22s %11s %9s\n", name_width + 35, "", "32-byte sectors", "bank conflicts",
            "tensor cores", "other", "estimated");
    fprintf(file, "%-*s %8s %7s %7s %9s %10s %10s %9s %9s %9s %12s %11s %9s\n", name_width, "kernel", "launches",
            "blocks", "threads", "occupancy", "requested", "moved", "loads", "stores", "instr.", "flops", "instr.",
            "us");
    for (int i = 0; i < report.count; i++) {
        double microseconds = estimate_microseconds(&report.launches[i]);
        print_row(file, name_width, &report.launches[i], microseconds);
        add_counts(&total, &report.launches[i]);
        total_microseconds += microseconds;
        free(report.launches[i].name);
    }
    print_row(file, name_width, &total, total_microseconds);
    fputs("The time is a roofline estimate from these counts and an H100's published rates, not a measurement.\n",
          file);
    free(report.launches);
    memset(&report, 0, sizeof report);
}
