// How fast this machine reads as many bytes as GPT-2 has weights, on all its cores: once for each line of input.
#include <err.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, BYTES = 238 * HUGE_PAGE, PASSES = 8, MOST_STREAMS = 8 };

typedef struct Line {
    _Alignas(64) int words[16];
} Line;

static volatile Line sink;

// A core's prefetchers keep more lines in flight when it reads several places in turn.
static void read_all(const Line *lines, int streams) {
#pragma omp parallel
    {
        size_t length = BYTES / sizeof(Line) / omp_get_num_threads() / streams;
        const Line *share = lines + length * streams * omp_get_thread_num();
        Line all = {0};
        for (size_t i = 0; i < length; i++)
            for (int stream = 0; stream < streams; stream++)
                for (int word = 0; word < 16; word++)
                    all.words[word] |= share[stream * length + i].words[word];
        sink = all;
    }
}

int main(void) {
    Line *lines = aligned_alloc(HUGE_PAGE, BYTES);
    if (!lines)
        err(1, "can't allocate");
    madvise(lines, BYTES, MADV_HUGEPAGE);
    memset(lines, 1, BYTES);
    for (char line[16]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        double best = 0;
        for (int streams = 1; streams <= MOST_STREAMS; streams *= 2) {
            double start = omp_get_wtime();
            for (int pass = 0; pass < PASSES; pass++)
                read_all(lines, streams);
            double rate = (double)BYTES * PASSES / (omp_get_wtime() - start);
            best = rate > best ? rate : best;
        }
        printf("%.1f GB/s\n", best / 1e9);
    }
    free(lines);
}
