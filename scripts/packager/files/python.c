/* SPDX-License-Identifier: MIT */
/*
 * jobacct-python: finds a Python that the packaged libraries fit, and has it run ../start.py, isolated from the site's
 * packages and the caller's PYTHON variables. Under the name python-jobacct it runs the command, for front.c.
 *
 * It looks at every launch, so it follows an upgrade of the host's Python, and runs wherever it is unpacked.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define CHOICE "/etc/jobacct/python"

static const char *const PYTHONS[] = {VERSIONS}; /* the newest first */
static const char *const PREFIXES[] = {"/usr", "/usr/local"};
#define RANGE PYTHONS[COUNT(PYTHONS) - 1], PYTHONS[0]

static _Noreturn void refuse(const char *format, ...)
{
	va_list values;

	va_start(values, format);
	fputs("jobacct: ", stderr);
	vfprintf(stderr, format, values);
	fputs("\n", stderr);
	exit(125);
}

static const char *last_part(const char *path)
{
	const char *slash = strrchr(path, '/');

	return slash ? slash + 1 : path;
}

static int exists(const char *prefix, const char *middle, const char *version, const char *end)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s/python%s%s", prefix, middle, version, end);
	return !access(path, F_OK);
}

/* Debian's python3.N-minimal has the program without most of its library. */
static int is_whole(const char *prefix, const char *version)
{
	return exists(prefix, "bin", version, "") && (exists(prefix, "lib", version, "/sqlite3/__init__.py") ||
						      exists(prefix, "lib64", version, "/sqlite3/__init__.py"));
}

static char *chosen(const char *path, const char *by)
{
	char *real = realpath(path, NULL);

	for (size_t i = 0; real && i < COUNT(PYTHONS); i++)
		if (!strncmp(last_part(real), "python", 6) && !strcmp(last_part(real) + 6, PYTHONS[i]))
			return real;
	refuse("%s leads to no Python from %s to %s; make it lead to a program such as python3.12, or remove it", by, RANGE);
}

/* The one that the package was set up with, whose folder has the site's own libraries. It writes "cpython-311". */
static int was_set_up_with(const char *start, const char *version)
{
	char path[PATH_MAX];
	int minor = -1;
	FILE *file;

	snprintf(path, sizeof(path), "%.*scompiled-for", (int)(last_part(start) - start), start);
	if (!(file = fopen(path, "re")))
		return 0;
	if (fscanf(file, "cpython-3%d", &minor) != 1)
		minor = -1;
	fclose(file);
	return minor == atoi(version + 2);
}

static char *find_python(const char *start)
{
	static char path[PATH_MAX];
	const char *named = getenv("JOBACCT_PYTHON");

	if (named && *named)
		return chosen(named, "JOBACCT_PYTHON");
	if (readlink(CHOICE, path, 1) > 0)
		return chosen(CHOICE, CHOICE);
	for (int any = 0; any < 2; any++)
		for (size_t p = 0; p < COUNT(PREFIXES); p++)
			for (size_t i = 0; i < COUNT(PYTHONS); i++)
				if (is_whole(PREFIXES[p], PYTHONS[i]) && (any || was_set_up_with(start, PYTHONS[i]))) {
					snprintf(path, sizeof(path), "%s/bin/python%s", PREFIXES[p], PYTHONS[i]);
					return path;
				}
	refuse("this host has no Python from %s to %s; run 'dnf install python3.12' or 'apt install python3.11', "
	       "or link " CHOICE " to one", RANGE);
}

/* Whether it is for the interpreter itself, and not for start.py. */
static int is_option(const char *word)
{
	return word && word[0] == '-' && word[1] && strcmp(word, "-c") && strcmp(word, "-m");
}

int main(int argc, char **argv)
{
	const char *called = (const char *)getauxval(AT_EXECFN);
	int is_command = !strcmp(last_part(called), "python-jobacct");
	char *own = realpath("/proc/self/exe", NULL), **words = calloc(argc + 8, sizeof(*words)), **next = words;
	char start[PATH_MAX];
	struct rlimit size;

	if (!words || (!own && !(own = realpath(called, NULL))))
		refuse("cannot find its own folder; mount /proc");
	*strrchr(own, '/') = 0;
	snprintf(start, sizeof(start), "%.*s/start.py", (int)(last_part(own) - own - 1), own);

	*next++ = find_python(start);
	*next++ = "-I";
	*next++ = "-S";
	if (getrlimit(RLIMIT_FSIZE, &size) || size.rlim_cur != RLIM_INFINITY)
		*next++ = "-B"; /* it would leave bytecode cut short */
	for (argv += argc > 0; !is_command && is_option(*argv); *next++ = *argv++)
		if (!strchr("-WX", (*argv)[1]) && strpbrk(*argv, "cm"))
			refuse("give -c or -m as a word of its own, not in %s", *argv);
		else if ((!strcmp(*argv, "-W") || !strcmp(*argv, "-X")) && argv[1])
			*next++ = *argv++;
	*next++ = start;
	*next++ = is_command ? "jobacct" : "python";
	while (*argv)
		*next++ = *argv++;
	/* Python heeds these two even under -I. */
	unsetenv("PYTHONEXECUTABLE");
	unsetenv("__PYVENV_LAUNCHER__");
	execv(words[0], words);
	refuse("cannot run %s: %s; mend that Python, or link " CHOICE " to another", words[0], strerror(errno));
}
