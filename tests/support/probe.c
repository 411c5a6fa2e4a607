/*
 * Tells what a job can see of its surroundings.
 *
 *     probe                 prints its environment, limits, umask, signal state, descriptors and terminal
 *     probe signals [own]   prints each signal that it gets until its input ends; with `own`, from its own process group
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int tell_signals(int own_group)
{
	struct signalfd_siginfo info;
	sigset_t all;

	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, NULL);
	if (own_group)
		setpgid(0, 0);
	struct pollfd waits[] = {{signalfd(-1, &all, 0), POLLIN}, {0, POLLIN}};

	dprintf(1, "ready\n");
	while (poll(waits, 2, 280000) > 0 && waits[0].revents && read(waits[0].fd, &info, sizeof(info)) > 0)
		dprintf(1, "%u %d\n", info.ssi_signo, info.ssi_int);
	return 0;
}

int main(int argc, char **argv)
{
	unsigned long blocked, action[4];
	struct rlimit limit;
	struct stat info;
	char folder[4096];

	if (argc > 1 && !strcmp(argv[1], "signals"))
		return tell_signals(argc > 2);
	for (char **word = argv; *word; word++)
		printf("arg %s\n", *word);
	for (char **entry = environ; *entry; entry++)
		printf("env %s\n", *entry);
	for (int kind = 0; kind < RLIM_NLIMITS && !getrlimit(kind, &limit); kind++)
		printf("limit %d %lu %lu\n", kind, limit.rlim_cur, limit.rlim_max);
	syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &blocked, 8);
	printf("umask %o\nblocked %lx\nnice %d\n", umask(0), blocked, getpriority(PRIO_PROCESS, 0));
	for (int number = 1; number <= 64; number++)
		if (!syscall(SYS_rt_sigaction, number, NULL, action, 8) && action[0])
			printf("ignored %d\n", number);
	for (int fd = 0; fd < 1100; fd++)
		if (!fstat(fd, &info))
			printf("fd %d type %o flags %o tty %d\n", fd, info.st_mode & S_IFMT, fcntl(fd, F_GETFL), isatty(fd));
	printf("ids %d %d\nforeground %d\n", getuid(), getgid(), tcgetpgrp(0) == getpgrp());
	printf("folder %s\n", getcwd(folder, sizeof(folder)) ? folder : "gone");
	return 0;
}
