// CPU quotas. A container or a systemd unit may see every processor and be allowed the time of a few.
#include "runtime/platform/linux/processors.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *open_file(const char *directory, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", directory, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

static bool has_cpu_controller(char *list) {
    for (const char *item; (item = strsep(&list, ","));)
        if (strcmp(item, "cpu") == 0)
            return true;
    return false;
}

// ---- One cgroup

// The number at `index` in the file's first line, or 0 if there is none, as for "max".
static long read_number(const char *directory, const char *name, int index) {
    char line[64], *rest = line;
    FILE *file = open_file(directory, name);
    if (!file)
        return 0;
    long number = 0;
    if (fgets(line, sizeof line, file))
        for (int i = 0; i <= index; i++)
            number = strtol(rest, &rest, 10);
    fclose(file);
    return number;
}

static long read_limit(const char *directory, bool is_v2) {
    long quota = read_number(directory, is_v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    long period = quota > 0 ? read_number(directory, is_v2 ? "cpu.max" : "cpu.cfs_period_us", is_v2) : 0;
    return period > 0 ? (quota - 1) / period + 1 : LONG_MAX;
}

// ---- One hierarchy

typedef struct Mount {
    const char *cgroup; // the one at the mount point
    const char *directory;
} Mount;

// Decodes the octal escapes of /proc/self/mountinfo in place, such as \040 for a space.
static const char *unescape_path(char *path) {
    char *output = path;
    for (const char *input = path; *input;) {
        bool is_escape = *input == '\\' && strspn(input + 1, "01234567") >= 3;
        *output++ = (char)(is_escape ? (input[1] - '0') * 64 + (input[2] - '0') * 8 + (input[3] - '0') : *input);
        input += is_escape ? 4 : 1;
    }
    *output = '\0';
    return path;
}

// A line is "ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS... - TYPE SOURCE SUPER_OPTIONS". False for another hierarchy's.
static bool parse_mount(char *line, bool is_v2, Mount *mount) {
    char *type = strstr(line, is_v2 ? " - cgroup2 " : " - cgroup "), *fields[5];
    if (!type || !(is_v2 || has_cpu_controller(strrchr(type, ' ') + 1)))
        return false;
    for (int i = 0; i < 5; i++)
        if (!(fields[i] = strsep(&line, " ")))
            return false;
    *mount = (Mount){unescape_path(fields[3]), unescape_path(fields[4])};
    return true;
}

// The minimum over `cgroup` and those of its ancestors that the mount shows.
static long read_mount_limit(const char *root, Mount mount, const char *cgroup, bool is_v2) {
    size_t prefix_length = strcmp(mount.cgroup, "/") == 0 ? 0 : strlen(mount.cgroup);
    if (strncmp(cgroup, mount.cgroup, prefix_length) != 0 || (cgroup[prefix_length] && cgroup[prefix_length] != '/'))
        return LONG_MAX;
    char directory[PATH_MAX];
    if (snprintf(directory, sizeof directory, "%s%s%s", root, mount.directory, cgroup + prefix_length) >= PATH_MAX)
        return LONG_MAX;
    char *relative_path = directory + strlen(root) + strlen(mount.directory);
    for (long minimum = LONG_MAX;;) {
        long limit = read_limit(directory, is_v2);
        minimum = limit < minimum ? limit : minimum;
        char *separator = strrchr(relative_path, '/');
        if (!separator)
            return minimum;
        *separator = '\0';
    }
}

// Reads a line without its newline. The pieces of a longer one, as an overlay mount's may be, parse as nothing.
static bool read_line(FILE *file, char line[PATH_MAX]) {
    if (!fgets(line, PATH_MAX, file))
        return false;
    line[strcspn(line, "\n")] = '\0';
    return true;
}

static long read_hierarchy_limit(const char *root, const char *cgroup, bool is_v2) {
    FILE *mounts = open_file(root, "proc/self/mountinfo");
    if (!mounts)
        return LONG_MAX;
    long minimum = LONG_MAX;
    for (char line[PATH_MAX]; read_line(mounts, line);) {
        Mount mount;
        long limit = parse_mount(line, is_v2, &mount) ? read_mount_limit(root, mount, cgroup, is_v2) : LONG_MAX;
        minimum = limit < minimum ? limit : minimum;
    }
    fclose(mounts);
    return minimum;
}

// A line of /proc/self/cgroup is "ID:CONTROLLERS:PATH", with no controllers for v2.
long tdsl_read_cgroup_cpu_limit(const char *root) {
    FILE *cgroups = open_file(root, "proc/self/cgroup");
    if (!cgroups)
        return LONG_MAX;
    long minimum = LONG_MAX;
    for (char line[PATH_MAX]; read_line(cgroups, line);) {
        char *cgroup = line;
        strsep(&cgroup, ":");
        char *controllers = strsep(&cgroup, ":");
        bool is_v2 = cgroup && !*controllers;
        long limit =
            is_v2 || (cgroup && has_cpu_controller(controllers)) ? read_hierarchy_limit(root, cgroup, is_v2) : LONG_MAX;
        minimum = limit < minimum ? limit : minimum;
    }
    fclose(cgroups);
    return minimum;
}
