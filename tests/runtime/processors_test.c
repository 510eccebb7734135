// The default thread count and the workers' affinity: cgroup quotas, pinned threads and OpenMP's binding.
#include "runtime/platform/linux/processors.h"
#include "tests/runtime/entries.h"
#include "tests/runtime/testing.h"

#include <dirent.h>
#include <dlfcn.h>
#include <ftw.h>
#include <limits.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

// ---- Quotas, in a temporary directory that stands for /

static char root[64];

static int create_root(void **state) {
    (void)state;
    return !mkdtemp(strcpy(root, "cgroup-root-XXXXXX"));
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *position) {
    (void)status, (void)type, (void)position;
    return remove(path);
}

static int remove_root(void **state) {
    (void)state;
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void write_file(const char *name, const char *contents) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *separator = path; (separator = strchr(separator + 1, '/')); *separator = '/') {
        *separator = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(contents, file) >= 0 && fclose(file) == 0);
}

#define assert_limit(expected) assert_int_equal(tdsl_read_cgroup_cpu_limit(root), expected)
#define V2_MOUNT "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"

TEST(test_v2_takes_the_minimum_over_ancestors) {
    write_file("proc/self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" V2_MOUNT);
    write_file("proc/self/cgroup", "0::/a.slice/b:c.slice/d.service\n");
    write_file("sys/fs/cgroup/a.slice/b:c.slice/d.service/cpu.max", "max 100000\n");
    write_file("sys/fs/cgroup/a.slice/sibling/cpu.max", "100000 100000\n");
    assert_limit(LONG_MAX);
    write_file("sys/fs/cgroup/a.slice/b:c.slice/d.service/cpu.max", "800000 100000\n");
    assert_limit(8);
    write_file("sys/fs/cgroup/a.slice/cpu.max", "125000 50000\n");
    assert_limit(3);
}

TEST(test_v2_in_a_cgroup_namespace) {
    write_file("proc/self/mountinfo", V2_MOUNT);
    write_file("proc/self/cgroup", "0::/\n");
    write_file("sys/fs/cgroup/cpu.max", "1000 100000\n");
    assert_limit(1);
}

TEST(test_v1_uses_the_cpu_controller) {
    write_file("proc/self/mountinfo", "31 25 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
                                      "32 25 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
                                      "33 25 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n");
    write_file("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/pods/one\n0::/\n");
    write_file("sys/fs/cgroup/cpu,cpuacct/other/cpu.cfs_quota_us", "100000\n");
    write_file("sys/fs/cgroup/cpu,cpuacct/other/cpu.cfs_period_us", "100000\n");
    write_file("sys/fs/cgroup/cpu,cpuacct/pods/one/cpu.cfs_quota_us", "-1\n");
    write_file("sys/fs/cgroup/cpu,cpuacct/pods/one/cpu.cfs_period_us", "100000\n");
    assert_limit(LONG_MAX);
    write_file("sys/fs/cgroup/cpu,cpuacct/pods/cpu.cfs_quota_us", "400000\n");
    write_file("sys/fs/cgroup/cpu,cpuacct/pods/cpu.cfs_period_us", "100000\n");
    assert_limit(4);
}

TEST(test_v1_mount_of_a_container_cgroup) {
    static char mounts[4 * PATH_MAX];
    snprintf(mounts, sizeof mounts, "1 0 0:1 / / rw - overlay overlay rw,lowerdir=%0*d\n%s", 2 * PATH_MAX, 0,
             "32 25 0:28 /docker/ab /my\\040cgroups/cpu ro master:9 - cgroup cgroup rw,cpuacct,cpu\n");
    write_file("proc/self/mountinfo", mounts);
    write_file("my cgroups/cpu/cpu.cfs_quota_us", "150000\n");
    write_file("my cgroups/cpu/cpu.cfs_period_us", "100000\n");
    write_file("proc/self/cgroup", "4:cpuacct,cpu:/docker/ab\n");
    assert_limit(2);
    write_file("proc/self/cgroup", "4:cpuacct,cpu:/docker/abc\n");
    assert_limit(LONG_MAX);
}

TEST(test_missing_or_malformed_files_give_no_limit) {
    assert_limit(LONG_MAX);
    write_file("proc/self/cgroup", "\nnonsense\n1:cpu\n0::/\n");
    assert_limit(LONG_MAX);
    write_file("proc/self/mountinfo", " - cgroup2 \n" V2_MOUNT);
    write_file("sys/fs/cgroup/cpu.max", "100000 0\n");
    assert_limit(LONG_MAX);
}

// ---- Affinity. The thread count is read once, so each case runs in a child process.

static cpu_set_t initial_affinity;

static void assert_in_child(bool (*run)(void)) {
    if (CPU_COUNT(&initial_affinity) < 2)
        skip();
    fflush(NULL);
    if (fork() == 0)
        _exit(!run());
    int status = -1;
    wait(&status);
    assert_int_equal(status, 0);
}

static cpu_set_t get_affinity(pid_t thread) {
    cpu_set_t affinity = {0};
    sched_getaffinity(thread, sizeof affinity, &affinity);
    return affinity;
}

static void pin_calling_thread(void) {
    cpu_set_t affinity = {0};
    CPU_SET(sched_getcpu(), &affinity);
    sched_setaffinity(0, sizeof affinity, &affinity);
}

static int count_threads_with_affinity(const cpu_set_t *expected) {
    DIR *directory = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *entry; directory && (entry = readdir(directory));) {
        pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);
        cpu_set_t affinity = get_affinity(thread);
        count += thread && CPU_EQUAL(&affinity, expected);
    }
    if (directory)
        closedir(directory);
    return count;
}

// Whether the default count and a new worker's affinity are those of `expected`, and the caller's is unchanged.
static bool uses_processors(const cpu_set_t *expected) {
    long quota = tdsl_read_cgroup_cpu_limit(""), processor_count = CPU_COUNT(expected);
    cpu_set_t before = get_affinity(0);
    int matching_count = count_threads_with_affinity(expected);
    tdsl_context *context = tdsl_context_create(NULL);
    bool is_correct = tdsl_threads(NULL) == (quota < processor_count ? quota : processor_count) &&
                      tdsl_set_threads(context, 2) == TDSL_OK && try_accumulate(context, 4096) == TDSL_OK &&
                      count_threads_with_affinity(expected) > matching_count;
    tdsl_context_destroy(context);
    cpu_set_t after = get_affinity(0);
    return is_correct && CPU_EQUAL(&before, &after);
}

static void *check_in_pinned_thread(void *is_correct) {
    pin_calling_thread();
    *(bool *)is_correct = uses_processors(&initial_affinity);
    return NULL;
}

static bool run_pinned_thread(void) {
    bool is_correct = false;
    pthread_t thread;
    return !pthread_create(&thread, NULL, check_in_pinned_thread, &is_correct) && !pthread_join(thread, NULL) &&
           is_correct;
}

TEST(test_pinned_caller_gets_the_processors_of_the_process) {
    assert_in_child(run_pinned_thread);
}

static bool load_binding_openmp(void) {
    setenv("OMP_PROC_BIND", "true", 1);
    setenv("OMP_PLACES", "threads", 1);
    bool is_loaded = dlopen("libgomp.so.1", RTLD_NOW | RTLD_LOCAL);
    cpu_set_t affinity = get_affinity(0);
    return is_loaded && CPU_COUNT(&affinity) == 1;
}

static bool run_under_openmp(void) {
    return load_binding_openmp() && uses_processors(&initial_affinity);
}

TEST(test_openmp_binding_keeps_the_initial_affinity) {
    assert_in_child(run_under_openmp);
}

static bool run_restricted_under_openmp(void) {
    pin_calling_thread();
    cpu_set_t restricted = get_affinity(0);
    return load_binding_openmp() && uses_processors(&restricted);
}

TEST(test_restricted_process_stays_restricted) {
    assert_in_child(run_restricted_under_openmp);
}

#define CGROUP_TEST(name) cmocka_unit_test_setup_teardown(name, create_root, remove_root)

int main(void) {
    unsetenv("TDSL_NUM_THREADS");
    initial_affinity = get_affinity(0);
    const struct CMUnitTest tests[] = {
        CGROUP_TEST(test_v2_takes_the_minimum_over_ancestors),
        CGROUP_TEST(test_v2_in_a_cgroup_namespace),
        CGROUP_TEST(test_v1_uses_the_cpu_controller),
        CGROUP_TEST(test_v1_mount_of_a_container_cgroup),
        CGROUP_TEST(test_missing_or_malformed_files_give_no_limit),
        cmocka_unit_test(test_pinned_caller_gets_the_processors_of_the_process),
        cmocka_unit_test(test_openmp_binding_keeps_the_initial_affinity),
        cmocka_unit_test(test_restricted_process_stays_restricted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
