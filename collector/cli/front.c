/* SPDX-License-Identifier: MIT */
/*
 * The `jobacct` program. It starts the Python script python-jobacct, which lies beside it, in surroundings that Python
 * can live in. It is linked statically, so that the caller's LD_ variables do not act on it.
 *
 * What a caller sets up for a job can break Python, and Python changes some of it before our code could look. So before
 * a command that launches a job, each entry of the environment is put away as _JOBACCT_0, _JOBACCT_1 and so on, and the
 * signals, limits and streams are noted in _JOBACCT_CALLER. launch/caller.py gives them back to the job.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MIB (1024 * 1024)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

/* The starts of the entries that the collector of a job reads for itself. */
static const char *const OURS[] = {
	"JOBACCT_", "SLURM", "XDG_", "DBUS_", "LC_", "LANG=", "TZ=", "PATH=", "HOME=", "TMPDIR=", "COLUMNS=",
	"PYTHONUSERBASE=", "PYTHONPYCACHEPREFIX=", "PYTHONDONTWRITEBYTECODE=",
};

static const struct {
	int resource;
	rlim_t least, wanted;
	char option; /* ulimit's */
} NEEDS[] = {
	{RLIMIT_AS, 96 * MIB, RLIM_INFINITY, 'v'}, {RLIMIT_DATA, 48 * MIB, RLIM_INFINITY, 'd'},
	{RLIMIT_STACK, MIB / 8, 8 * MIB, 's'},     {RLIMIT_NOFILE, 48, MIB, 'n'},
	{RLIMIT_FSIZE, 0, RLIM_INFINITY, 'f'},     {RLIMIT_CPU, 0, RLIM_INFINITY, 't'},
	{RLIMIT_NPROC, 0, RLIM_INFINITY, 'u'},
};

static struct rlimit limits[COUNT(NEEDS)];
static uint64_t blocked;
static char **environment, *caller = "_JOBACCT_CALLER=";
static size_t entries;

static _Noreturn void refuse(const char *cause, const char *fix)
{
	fprintf(stderr, "jobacct: %s; %s\n", cause, fix);
	exit(125);
}

static char *text(const char *format, ...)
{
	va_list values;
	char *result;

	va_start(values, format);
	if (vasprintf(&result, format, values) < 0)
		refuse("out of memory", "raise 'ulimit -v' and 'ulimit -d'");
	va_end(values);
	return result;
}

static int starts_with(const char *whole, const char *start)
{
	return !strncmp(whole, start, strlen(start));
}

static char *script_path(void)
{
	char *own = realpath("/proc/self/exe", NULL);

	if (!own && !(own = realpath((char *)getauxval(AT_EXECFN), NULL)))
		refuse("cannot find its own folder", "mount /proc");
	return text("%.*s/python-jobacct", (int)(strrchr(own, '/') - own), own);
}

/* Whether the script's interpreter came with a folder of LD_LIBRARY_PATH, as one from an environment module does. */
static int needs_libraries(const char *script, const char *folders)
{
	char line[PATH_MAX] = "", *python, *prefix;
	int fd = open(script, O_RDONLY | O_CLOEXEC);

	if (read(fd, line, sizeof(line) - 1) < 3)
		return 0;
	close(fd);
	char *name = strstr(line, "'exec' "); /* pip's form for a path that is too long for #! */

	name = strchr(name ? name : line, '/');
	if (!name || !(python = realpath(strtok(name, " \"\n"), NULL)))
		return 0;
	for (char *rest = text("%s", folders), *folder; (folder = strsep(&rest, ":"));)
		if ((prefix = realpath(text("%s/..", folder), NULL)) && strcmp(prefix, "/usr") &&
		    starts_with(python, text("%s/", prefix)))
			return 1;
	return 0;
}

/* Only a folder that holds jobacct may come before Python's own modules. cli/program.py adds the rest, last. */
static void divide_python_path(const char *folders)
{
	char *first = "PYTHONPATH=";

	environment[entries++] = text("_JOBACCT_PYTHONPATH=%s", folders);
	for (char *rest = text("%s", folders), *folder; (folder = strsep(&rest, ":"));)
		if (*folder && !access(text("%s/jobacct/collector", folder), F_OK))
			first = text("%s%s%s", first, first[strlen(first) - 1] == '=' ? "" : ":", folder);
	environment[entries++] = first;
}

static int is_ours(const char *entry, const char *script)
{
	for (size_t i = 0; i < COUNT(OURS); i++)
		if (starts_with(entry, OURS[i]))
			return 1;
	return starts_with(entry, "LD_LIBRARY_PATH=") && needs_libraries(script, strchr(entry, '=') + 1);
}

static void make_environment(const char *script, int launching)
{
	size_t count = 0;

	while (environ[count])
		count++;
	if (!(environment = calloc(2 * count + 8, sizeof(*environment))))
		refuse("out of memory", "raise 'ulimit -v' and 'ulimit -d'");
	for (size_t i = 0; i < count; i++) {
		char *entry = environ[i];

		if (launching)
			environment[entries++] = text("_JOBACCT_%zu=%s", i, entry);
		if (launching ? is_ours(entry, script) :
				!starts_with(entry, "PYTHONPATH=") && !starts_with(entry, "PYTHONHOME=") && !starts_with(entry, "_JOBACCT_"))
			environment[entries++] = entry;
	}
	if (getenv("PYTHONPATH"))
		divide_python_path(getenv("PYTHONPATH"));
}

/* Returns the option of a limit that stays too low, or 0. */
static char raise_limits(void)
{
	char too_low = 0;

	for (size_t i = 0; i < COUNT(NEEDS); i++) {
		struct rlimit *old = &limits[i], new = {NEEDS[i].wanted, NEEDS[i].wanted};

		if (getrlimit(NEEDS[i].resource, old) || old->rlim_cur >= new.rlim_cur)
			continue;
		caller = text("%s limit=%d,%llu,%llu", caller, NEEDS[i].resource, (unsigned long long)old->rlim_cur,
			      (unsigned long long)old->rlim_max);
		if (old->rlim_max > new.rlim_max)
			new.rlim_max = old->rlim_max;
		if (setrlimit(NEEDS[i].resource, &new)) { /* only root can raise a hard limit */
			new.rlim_cur = new.rlim_max = old->rlim_max;
			setrlimit(NEEDS[i].resource, &new);
		}
		if (new.rlim_cur < NEEDS[i].least)
			too_low = NEEDS[i].option;
		if (NEEDS[i].resource == RLIMIT_FSIZE && new.rlim_cur != RLIM_INFINITY)
			environment[entries++] = "PYTHONDONTWRITEBYTECODE=1"; /* it would leave files cut short */
	}
	return too_low;
}

/* SIGINT is held back until Python's handler is out of the way. */
static void note_signals(void)
{
	uint64_t ignored = 0, interrupt = 1 << (SIGINT - 1);

	for (int signal = 1; signal <= 64; signal++) {
		unsigned long action[4] = {0};

		syscall(SYS_rt_sigaction, signal, NULL, action, 8);
		ignored |= (uint64_t)(action[0] == (unsigned long)SIG_IGN) << (signal - 1);
	}
	syscall(SYS_rt_sigprocmask, SIG_BLOCK, &interrupt, &blocked, 8);
	caller = text("%s blocked=%llu ignored=%llu", caller, (unsigned long long)blocked, (unsigned long long)ignored);
}

/* Python will not start with a folder for a standard stream. */
static void park_streams(void)
{
	struct stat info;

	for (int fd = 0; fd < 3; fd++)
		if (!fstat(fd, &info) && S_ISDIR(info.st_mode)) {
			caller = text("%s stream=%d,%d", caller, fd, fcntl(fd, F_DUPFD, 3));
			dup2(open("/dev/null", O_RDWR | O_CLOEXEC), fd);
		}
}

/* The job matters more than its record, unless the caller asked for something that would then be missing. */
static _Noreturn void run_bare(char **argv, const char *cause, const char *fix)
{
	char **command = argv + 2;

	while (*command && (!strcmp(*command, "-q") || !strcmp(*command, "--quiet")))
		command++;
	int has_options = *command && **command == '-' && strcmp(*command++, "--");

	if (strcmp(argv[1], "run") || has_options || !*command)
		refuse(cause, fix);
	fprintf(stderr, "jobacct: the command runs unmeasured, since %s; %s\n", cause, fix);
	for (size_t i = 0; i < COUNT(NEEDS); i++)
		setrlimit(NEEDS[i].resource, &limits[i]);
	syscall(SYS_rt_sigprocmask, SIG_SETMASK, &blocked, NULL, 8);
	execvp(*command, command);
	int error = errno;

	fprintf(stderr, "jobacct: cannot run the command: %s; check its name and PATH\n", strerror(error));
	exit(error == ENOENT ? 127 : 126);
}

int main(int argc, char **argv)
{
	int launching = argc > 1 && (!strcmp(argv[1], "run") || !strcmp(argv[1], "compare"));
	char *script = script_path(), too_low;

	make_environment(script, launching);
	if (launching) {
		note_signals();
		if ((too_low = raise_limits()))
			run_bare(argv, text("'ulimit -%c' leaves no room for the collector", too_low),
				 "raise it, or set it inside the command");
		park_streams();
		environment[entries++] = caller;
		environment[entries++] = "MALLOC_ARENA_MAX=1"; /* each more would take 64 MiB of 'ulimit -v' */
	}
	execve(script, argv, environment);
	if (errno == E2BIG && launching)
		run_bare(argv, "the environment and arguments leave no room for the collector's", "shorten them");
	refuse(text("cannot run python-jobacct, which must lie beside it: %s", strerror(errno)), "reinstall jobacct");
}
