/* SPDX-License-Identifier: MIT */
/*
 * start-task: makes a process that owes nothing to its launcher.
 *
 * A task forked from Python would be billed for the interpreter's pages and for tearing them down at exec, and would
 * carry its RSS as a floor under ru_maxrss. So the launcher spawns this small program:
 *
 *     start-task ROLE CHANNEL_FD CGROUP_FD     (CGROUP_FD may be -1)
 *
 *     task      makes the process directly inside the cgroup, as a child of the launcher, and exits
 *     helper    makes it as an orphan, which the launcher's wait() will never see
 *     held      is itself the process
 *     witness   makes a child of the launcher that runs nothing, and tells which signals it has been sent
 *
 * The channel first brings the request: its size in four bytes, then NUL-ended fields of the form key=value (see
 * `obey`). It is kept out of our argv and environment, where other users could read it. We answer {STARTED, pid}. The
 * process then waits for one byte, and if it cannot exec it sends {stage, errno}.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SYSCALL_CLONE3 435
#define INTO_CGROUP 0x200000000ULL
#define EACH(value, key) for (char *value = find(key, NULL); value; value = find(key, value))

enum stage { STARTED, SETTING_UP, BECOMING_USER, ENTERING_FOLDER, EXECUTING };

static int channel;
static char *request, *request_end;

/* send and recv, because write and read would count as the job's I/O. */
static void tell(int first, int second)
{
	int message[2] = {first, second};

	send(channel, message, sizeof(message), MSG_NOSIGNAL);
}

static void receive(void *buffer, size_t size)
{
	for (ssize_t got; size; size -= got, buffer = (char *)buffer + got)
		if ((got = recv(channel, buffer, size, MSG_WAITALL)) <= 0)
			_exit(125);
}

static _Noreturn void fail(enum stage stage)
{
	int error = errno;

	tell(stage, error);
	_exit(stage != EXECUTING ? 125 : error == ENOENT ? 127 : 126);
}

static void *allocate(size_t count, size_t size)
{
	void *memory = calloc(count + 1, size);

	if (!memory)
		fail(SETTING_UP);
	return memory;
}

/* The key's first value, or the one that follows `after`. */
static char *find(const char *key, char *after)
{
	size_t length = strlen(key);

	for (char *field = after ? after + strlen(after) + 1 : request; field < request_end; field += strlen(field) + 1)
		if (!strncmp(field, key, length) && field[length] == '=')
			return field + length + 1;
	return NULL;
}

static size_t count_of(const char *key)
{
	size_t count = 0;

	EACH(value, key)
		count++;
	return count;
}

/* With a free place before the first, for a shell's name. */
static char **list_of(const char *key)
{
	char **list = (char **)allocate(count_of(key) + 1, sizeof(*list)) + 1, **next = list;

	EACH(value, key)
		*next++ = value;
	return list;
}

static uint64_t number(const char *text)
{
	return strtoull(text, NULL, 10);
}

/* A launcher that is shielded from the OOM killer must not pass the shield on. */
static void drop_oom_shield(void)
{
	int fd = open("/proc/self/oom_score_adj", O_RDWR | O_CLOEXEC);
	char sign;

	if (fd >= 0 && read(fd, &sign, 1) == 1 && sign == '-' && pwrite(fd, "0", 1, 0) < 0)
		fail(SETTING_UP);
	close(fd);
}

/* By system call, since a libc refuses to touch the signals that it keeps for itself. */
static void set_dispositions(uint64_t ignored)
{
	for (int signal = 1; signal <= 64; signal++) {
		unsigned long action[4] = {(unsigned long)(ignored >> (signal - 1) & 1 ? SIG_IGN : SIG_DFL)};

		syscall(SYS_rt_sigaction, signal, action, NULL, 8);
	}
}

static void set_mask(uint64_t blocked)
{
	syscall(SYS_rt_sigprocmask, SIG_SETMASK, &blocked, NULL, 8);
}

static pid_t clone_sibling(int cgroup)
{
	/* struct clone_args, which older headers lack: flags first, the cgroup last. */
	uint64_t arguments[11] = {[0] = CLONE_PARENT | INTO_CGROUP, [10] = cgroup};
	pid_t pid = cgroup < 0 ? -1 : syscall(SYSCALL_CLONE3, arguments, sizeof(arguments));

	/* Without clone3, the launcher moves the task while it waits. */
	return pid >= 0 ? pid : syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0);
}

static void become_user(const gid_t *groups, size_t count)
{
	if (find("set_groups", NULL) && setgroups(count, groups))
		fail(BECOMING_USER);
	EACH(value, "gid")
		if (setregid(number(value), number(value)))
			fail(BECOMING_USER);
	EACH(value, "uid")
		if (setreuid(number(value), number(value)))
			fail(BECOMING_USER);
}

static void set_limits(void)
{
	EACH(value, "limit") { /* RESOURCE,SOFT,HARD */
		char *rest;
		int resource = strtol(value, &rest, 10);
		struct rlimit limit;

		limit.rlim_cur = strtoull(rest + 1, &rest, 10);
		limit.rlim_max = number(rest + 1);
		if (setrlimit(resource, &limit))
			fail(SETTING_UP);
	}
}

/* As a shell does, it takes a file that the kernel cannot run for a script. */
static void try_exec(char *path, char **arguments, char **environment)
{
	execve(path, arguments, environment);
	if (errno == ENOEXEC && find("scripts", NULL)) {
		arguments[-1] = "/bin/sh";
		arguments[0] = path;
		execve(arguments[-1], arguments - 1, environment);
		fail(EXECUTING);
	}
}

static _Noreturn void execute(char *program, char **arguments, char **environment)
{
	const char *folders = "/bin:/usr/bin";
	int error = ENOENT;
	char path[PATH_MAX];

	if (!*program || strchr(program, '/')) {
		try_exec(program, arguments, environment);
		fail(EXECUTING);
	}
	for (char **entry = environment; *entry; entry++)
		if (!strncmp(*entry, "PATH=", 5)) {
			folders = *entry + 5;
			break;
		}
	for (const char *end; folders; folders = *end ? end + 1 : NULL) {
		int length = (end = strchrnul(folders, ':')) - folders;

		if (snprintf(path, sizeof(path), "%.*s%s%s", length, folders, length ? "/" : "", program) >= PATH_MAX)
			continue;
		try_exec(path, arguments, environment);
		if (errno == EACCES)
			error = errno;
		else if (errno != ENOENT && errno != ENOTDIR && errno != ESTALE && errno != ENODEV && errno != ETIMEDOUT)
			fail(EXECUTING);
	}
	errno = error;
	fail(EXECUTING);
}

/* What the request does not name stays as it is. Nothing is allocated once the limits are set. */
static _Noreturn void obey(void)
{
	char **arguments = list_of("arg"), **environment = list_of("env"), *program = find("program", NULL);
	gid_t *groups = allocate(count_of("group"), sizeof(*groups));
	size_t count = 0;

	EACH(value, "group")
		groups[count++] = number(value);
	EACH(value, "umask")
		umask(number(value));
	if (find("session", NULL))
		setsid();
	set_limits();
	become_user(groups, count);
	EACH(value, "cwd")
		if (chdir(value))
			fail(ENTERING_FOLDER);
	EACH(value, "blocked")
		set_mask(number(value));
	execute(program ? program : arguments[0], arguments, environment);
}

/* Each byte on the channel asks for {signal, sender} of all that are pending, and then {0, 0}. */
static _Noreturn void witness(void)
{
	static const struct timespec now;
	siginfo_t info;
	uint64_t all = ~0ULL;
	char byte;

	for (;;) {
		receive(&byte, 1);
		while (syscall(SYS_rt_sigtimedwait, &all, &info, &now, 8) > 0)
			tell(info.si_signo, info.si_code <= 0 ? info.si_pid : 0);
		tell(0, 0);
	}
}

int main(int argc, char **argv)
{
	uint32_t size;
	char go;

	if (argc != 4)
		return 125;
	const char *role = argv[1];
	int cgroup = atoi(argv[3]), is_witness = !strcmp(role, "witness");

	channel = atoi(argv[2]);
	fcntl(channel, F_SETFD, FD_CLOEXEC);
	fcntl(cgroup, F_SETFD, FD_CLOEXEC);
	receive(&size, sizeof(size));
	receive(request = allocate(size, 1), size);
	request_end = request + size;
	if (is_witness)
		prctl(PR_SET_NAME, "signal-witness");
	else if (strcmp(role, "helper"))
		drop_oom_shield();
	EACH(value, "ignored")
		set_dispositions(number(value));

	if (!strcmp(role, "held")) {
		tell(STARTED, getpid());
	} else {
		pid_t pid = strcmp(role, "helper") ? clone_sibling(cgroup) : fork();

		if (pid < 0)
			fail(SETTING_UP);
		if (pid > 0) {
			tell(STARTED, pid);
			return 0;
		}
	}
	if (is_witness)
		witness();
	receive(&go, 1);
	obey();
}
