// SPDX-License-Identifier: MIT OR GPL-2.0-only
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "announce.h"

#define MOST_LEFT 1000

static bool join(char path[PATH_MAX], const char *folder, const char *name)
{
	return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
}

static void write_file(const char *folder, const char *name, const char *data, ssize_t length)
{
	char path[PATH_MAX];
	int fd;

	if (length < 0 || !join(path, folder, name))
		return;
	fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
	if (fd < 0)
		return;
	if (write(fd, data, length) != length)
		unlink(path);
	close(fd);
}

static bool compose(struct request *request, struct announcement *step, const char *event, bool with_arguments)
{
	long long now_us = microseconds(CLOCK_REALTIME), age_us = microseconds(CLOCK_MONOTONIC) - shared.found_us;

	if (!open_request(request, event))
		return false;
	FIELD(request, "start_us=%lld", step->start_us ? step->start_us : now_us - age_us);
	FIELD(request, "sent_us=%lld", now_us);
	if (!step->start_us && !strcmp(event, "end"))
		FIELD(request, "launched=%d", 0);
	for (uint32_t i = 0; step->start_us && i < step->count; i++)
		FIELD(request, "task=%u,%d,%d", step->tasks[i].rank, (int)step->tasks[i].pid, step->tasks[i].status);
	step->describe(request, with_arguments);
	return true;
}

/* The cgroup is about to go, so leave its counters where the service will find them. */
static void leave_counters(struct announcement *step)
{
	static const char *const names[] = {
		"cpu.stat", "cpu.pressure", "io.stat", "io.pressure", "memory.stat", "memory.events", "memory.peak",
		"memory.swap.peak", "memory.pressure",
	};
	char left[PATH_MAX], draft[PATH_MAX], path[PATH_MAX], name[32], data[8192];
	struct request request;
	struct stat info;

	await_root();
	/* A folder's link count is two more than its folders. */
	if (!folder_path(left, "left") || stat(left, &info) || info.st_nlink >= MOST_LEFT + 2)
		return;
	snprintf(name, sizeof(name), ".%llu", shared.cgroup_id);
	if (!join(draft, left, name) || mkdir(draft, 0700))
		return;
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		if (join(path, shared.cgroup, names[i]))
			write_file(draft, names[i], data, read_file(path, data, sizeof(data)));
	if (compose(&request, step, "end", false) && close_request(&request)) {
		write_file(draft, "message", request.data, request.length);
		free(request.data);
	}
	if (join(path, left, name + 1))
		rename(draft, path);
}

void announce_launch(struct announcement *step)
{
	struct request request;

	if (compose(&request, step, "prepare", true))
		tell(&request, FOR_NOTICE);
}

void announce_start(struct announcement *step)
{
	struct request request;

	step->start_us = microseconds(CLOCK_REALTIME);
	if (compose(&request, step, "start", true))
		tell(&request, FOR_START);
}

void announce_end(struct announcement *step)
{
	struct request request;

	if (!compose(&request, step, "end", true) || !tell(&request, FOR_END))
		leave_counters(step);
}
