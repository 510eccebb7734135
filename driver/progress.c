// The progress line. A thread redraws it, since one pass or one call of LLVM may take many seconds.
#include "driver/progress.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { TICKS_PER_SECOND = 4, DEFAULT_COLUMNS = 80, MAX_LINE_BYTES = 256 };

static struct {
    pthread_mutex_t lock;
    const char *activity; // NULL while other output may be written
    bool is_visible;
} progress = {.lock = PTHREAD_MUTEX_INITIALIZER};

// The line is truncated to the terminal's width, since a carriage return would not undo a wrap.
static void draw_line(int seconds) {
    struct winsize size;
    int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : DEFAULT_COLUMNS;
    char line[MAX_LINE_BYTES];
    snprintf(line, sizeof line, "tdslc: %d s: %s", seconds, progress.activity);
    fprintf(stderr, "\r%.*s\033[K", columns - 1, line);
    progress.is_visible = true;
}

static time_t read_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// Nothing is drawn in the first second, or by a job in the background.
static void *run_ticker(void *unused) {
    for (time_t start = read_milliseconds();;) {
        nanosleep(&(struct timespec){.tv_nsec = 1000000000 / TICKS_PER_SECOND}, NULL);
        int seconds = (int)((read_milliseconds() - start) / 1000);
        pid_t foreground_group = tcgetpgrp(STDERR_FILENO);
        pthread_mutex_lock(&progress.lock);
        if (progress.activity && seconds > 0 && (foreground_group < 0 || foreground_group == getpgrp()))
            draw_line(seconds);
        pthread_mutex_unlock(&progress.lock);
    }
    return unused;
}

// The thread blocks every signal, so that the main thread can still defer them while it has temporary files.
static void start_ticker(void) {
    const char *terminal = getenv("TERM");
    if (!isatty(STDERR_FILENO) || (terminal && strcmp(terminal, "dumb") == 0))
        return;
    sigset_t all_signals, previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_ticker, NULL) == 0)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
}

void progress_show(const char *activity) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_ticker);
    pthread_mutex_lock(&progress.lock);
    progress.activity = activity;
    pthread_mutex_unlock(&progress.lock);
}

void progress_clear(void) {
    pthread_mutex_lock(&progress.lock);
    if (progress.is_visible)
        fputs("\r\033[K", stderr);
    progress.activity = NULL;
    progress.is_visible = false;
    pthread_mutex_unlock(&progress.lock);
}
