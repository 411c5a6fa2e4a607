/* SPDX-License-Identifier: MIT */
/*
 * A launcher that has the node service account for its step, as any user. docs/protocol.md defines the requests.
 *
 *     cc -o launcher examples/launcher.c
 *     ./launcher /run/jobacct/socket 4 512 make -j8        (four tasks, within 512 MiB)
 *
 * It prints the reply to `finish`, a field on each line, and exits with 0 if the step is COMPLETED.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_TASKS 64
#define EACH_FIELD(field) for (char *field = reply; field < reply + reply_size; field += strlen(field) + 1)

static int service;
static char request[1 << 16], reply[1 << 20];
static size_t request_size, reply_size;

static void put(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	request_size += vsnprintf(request + request_size, sizeof(request) - request_size, format, values) + 1;
	va_end(values);
	if (request_size >= sizeof(request))
		errx(125, "the command is too long");
}

static void begin(const char *event)
{
	request_size = 0;
	put("version=1");
	put("event=%s", event);
}

static const char *get(const char *key)
{
	EACH_FIELD(field)
		if (!strncmp(field, key, strlen(key)) && field[strlen(key)] == '=')
			return field + strlen(key) + 1;
	return "unknown";
}

/* Send the request, with a descriptor unless that is -1, and read packets up to the field `end`. */
static void ask(int fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = {0};
	struct iovec data = {request, request_size};
	struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};

	if (fd >= 0) {
		message.msg_control = control;
		message.msg_controllen = sizeof(control);
		*CMSG_FIRSTHDR(&message) = (struct cmsghdr){CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS};
		memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &fd, sizeof(fd));
	}
	sendmsg(service, &message, MSG_NOSIGNAL); /* if it fails, a refusal may be waiting */
	for (reply_size = 0; reply_size < 6 || memcmp(reply + reply_size - 6, "\0end=", 6);) {
		ssize_t got = recv(service, reply + reply_size, sizeof(reply) - reply_size, 0);

		if (got <= 0)
			errx(125, "the service does not answer");
		reply_size += got;
	}
	if (strcmp(get("status"), "ok"))
		errx(125, "the service refuses: %s", get("message"));
}

static void connect_to(const char *path)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	struct timeval patience = {.tv_sec = 60};

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	service = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	setsockopt(service, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
	if (connect(service, (struct sockaddr *)&address, sizeof(address)))
		err(125, "cannot reach the service at %s", path);
}

/* The task waits at the gate for a byte. If we die first, it runs nothing. */
static pid_t fork_held(char **command, int gate[2])
{
	pid_t pid = fork();
	char byte;

	if (pid < 0)
		err(125, "cannot fork");
	if (pid)
		return pid;
	close(gate[1]);
	if (read(gate[0], &byte, 1) == 1)
		execvp(command[0], command);
	_exit(127);
}

int main(int argc, char **argv)
{
	int count = argc > 4 ? atoi(argv[2]) : 0, gate[2], status;
	pid_t pids[MOST_TASKS];

	if (count < 1 || count > MOST_TASKS || pipe2(gate, O_CLOEXEC))
		errx(125, "usage: launcher SOCKET TASKS MIB COMMAND...");
	connect_to(argv[1]);
	begin("open");
	put("name=example");
	for (char **word = argv + 4; *word; word++)
		put("arg=%s", *word);
	ask(-1);
	printf("job=%s\n", get("job"));
	fflush(stdout);

	begin("limit");
	put("mem_bytes=%lld", atoll(argv[3]) << 20);
	ask(-1);

	for (int rank = 0; rank < count; rank++) {
		int pidfd = syscall(SYS_pidfd_open, pids[rank] = fork_held(argv + 4, gate), 0);

		begin("add");
		put("task=%d", rank);
		ask(pidfd);
		close(pidfd);
	}
	if (write(gate[1], request, count) != count)
		err(125, "cannot release the tasks");

	for (int rank = 0; rank < count; rank++) {
		waitpid(pids[rank], &status, 0);
		begin("exit");
		put("task=%d", rank);
		put("wait_status=%d", status);
		ask(-1);
		begin("read");
		ask(-1);
		fprintf(stderr, "task %d has ended; the step's peak is %s bytes so far\n", rank, get("memory.peak_bytes"));
	}

	begin("finish");
	ask(-1);
	EACH_FIELD(field)
		puts(field);
	return !!strcmp(get("state"), "COMPLETED");
}
