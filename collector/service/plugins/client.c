// SPDX-License-Identifier: MIT OR GPL-2.0-only
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#include "client.h"
#include "reply.h"

#define MOUNT "/sys/fs/cgroup"
#define PREFIX "jobacct_"
#define LARGEST_REPLY (128 << 10)
#define MOST_AS_USER_MS 100
#define FAIR_ANSWER_US 25000

const char *last_failure;

/*
 * Slurm loads each plugin with RTLD_LOCAL. The dynamic linker still binds all uses of a "unique" symbol to one copy,
 * and C has no word for that. Change the number in its name whenever the struct changes.
 */
__asm__(".pushsection .bss\n"
	".globl jobacct_shared_2\n"
	".type jobacct_shared_2, %gnu_unique_object\n"
	".size jobacct_shared_2, 12288\n"
	".balign 16\n"
	"jobacct_shared_2: .zero 12288\n"
	".popsection");
_Static_assert(sizeof(struct shared) <= 12288, "the room above is too small");

long long microseconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

ssize_t read_file(const char *path, char *data, size_t size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? -1 : read(fd, data, size);

	if (fd >= 0)
		close(fd);
	return length;
}

struct times reaped_times(void)
{
	struct times before = shared.reaped;
	struct rusage usage;

	if (!getrusage(RUSAGE_CHILDREN, &usage))
		shared.reaped = (struct times){usage.ru_utime.tv_sec * 1000000ULL + usage.ru_utime.tv_usec,
					       usage.ru_stime.tv_sec * 1000000ULL + usage.ru_stime.tv_usec};
	return (struct times){shared.reaped.user_us - before.user_us, shared.reaped.system_us - before.system_us};
}

bool in_foreground(void)
{
	return syscall(SYS_gettid) == getpid();
}

/* Settings */

bool set_option(const char *text)
{
	char *rest = NULL;
	long number = strncmp(text, "wait_ms=", 8) ? -1 : strtol(text + 8, &rest, 10);

	if (number >= 0 && number <= 600000 && rest != text + 8 && !*rest)
		shared.wait_ms = number;
	else if (!strncmp(text, "dir=/", 5) && strlen(text) < PATH_MAX)
		strcpy(shared.folder, text + 4);
	else if (!strcmp(text, "energy=share") || !strcmp(text, "energy=node"))
		shared.whole_node_energy = text[7] == 'n';
	else
		return false;
	return true;
}

void configure(void)
{
	/* By name, since srun loads the SPANK plugin too, and need not have it. */
	const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");
	char *words, *rest;

	if (shared.configured)
		return;
	shared.configured = true;
	shared.wait_ms = 900;
	strcpy(shared.folder, "/run/jobacct/slurm");
	if (!conf || !conf->job_acct_gather_params || !(rest = words = strdup(conf->job_acct_gather_params)))
		return;
	for (char *word; (word = strsep(&rest, ","));)
		if (!strncasecmp(word, PREFIX, strlen(PREFIX)) && !set_option(word + strlen(PREFIX)))
			slurm_error("jobacct: ignoring '%s' in JobAcctGatherParams; write " PREFIX "wait_ms=N, "
				    PREFIX "dir=/PATH or " PREFIX "energy=node", word);
	free(words);
}

/* Where several slurmd share a host, slurmstepd's scope is named for its node, and slurmd has the name after -N. */
static void find_node(char node[PATH_MAX])
{
	const char *end = strstr(shared.cgroup, "_slurmstepd.scope/"), *start;
	char words[PATH_MAX] = "";
	ssize_t length;

	*node = 0;
	if (end && (start = memrchr(shared.cgroup, '/', end - shared.cgroup))) {
		snprintf(node, PATH_MAX, "%.*s", (int)(end - start - 1), start + 1);
		return;
	}
	length = read_file("/proc/self/cmdline", words, sizeof(words) - 2);
	for (char *word = words; word < words + length; word += strlen(word) + 1)
		if (!strncmp(word, "-N", 2))
			strcpy(node, word[2] ? word + 2 : word + 3);
}

bool folder_path(char path[PATH_MAX], const char *name)
{
	const char *folder = shared.folder, *mark = strstr(folder, "%n");
	char node[PATH_MAX];

	if (!mark)
		return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
	find_node(node);
	return snprintf(path, PATH_MAX, "%.*s%s%s/%s", (int)(mark - folder), folder, node, mark + 2, name) < PATH_MAX;
}

/* The step */

/* slurmstepd sits in .../step_S/slurm, beside the tasks' .../step_S/user. A hybrid host mounts cgroup v2 lower down. */
bool find_step(void)
{
	const char *mount = access(MOUNT "/cgroup.procs", F_OK) ? MOUNT "/unified" : MOUNT;
	char text[PATH_MAX] = "\n", path[PATH_MAX], *line, *end;
	struct stat info;

	if (shared.cgroup_id)
		return true;
	if (read_file("/proc/self/cgroup", text + 1, sizeof(text) - 2) < 0 || !(line = strstr(text, "\n0::")))
		return false;
	line += strlen("\n0::");
	if (!(end = strstr(line, "/slurm\n")) || !memmem(line, end - line, "/step_", 6))
		return false;
	if (snprintf(path, PATH_MAX, "%s%.*s/user", mount, (int)(end - line), line) >= PATH_MAX || stat(path, &info))
		return false;
	strcpy(shared.cgroup, path);
	shared.found_us = microseconds(CLOCK_MONOTONIC);
	shared.cgroup_id = info.st_ino;
	return true;
}

bool is_extern_step(void)
{
	return strstr(shared.cgroup, "/step_extern/user");
}

/* Requests */

bool open_request(struct request *request, const char *event)
{
	*request = (struct request){0};
	if (!(request->out = open_memstream(&request->data, &request->length)))
		return false;
	FIELD(request, "version=%d", 1);
	FIELD(request, "event=%s", event);
	if (shared.cgroup_id) {
		FIELD(request, "cgroup=%s", shared.cgroup);
		FIELD(request, "cgroup_id=%llu", shared.cgroup_id);
	}
	return true;
}

bool close_request(struct request *request)
{
	if (!fclose(request->out))
		return true;
	free(request->data);
	return false;
}

/*
 * Time lost on a service that never answered stays spent. A prompt answer is free, however many tasks need one. What a
 * slow one takes beyond that is forgiven at 1% of the clock, so that a long job keeps some patience for its last task.
 */
static long long patience_us(enum share share)
{
	long long now_us = microseconds(CLOCK_MONOTONIC), forgiven_us = (now_us - shared.forgiven_at_us) / 100;

	if (!shared.cgroup_id) /* slurmd, for which no job waits */
		return shared.wait_ms * 500;
	if (!in_foreground()) /* Slurm holds a lock meanwhile, which a task's end may come to need */
		return shared.wait_ms * 100;
	shared.recent_us -= forgiven_us < shared.recent_us ? forgiven_us : shared.recent_us;
	shared.forgiven_at_us = now_us;
	return (shared.wait_ms * 1000 - shared.lost_us - shared.recent_us) * share / 6;
}

void await_root(void)
{
	for (int ms = 0; ms < MOST_AS_USER_MS && geteuid() && !getuid(); ms++)
		usleep(1000);
}

/* The second try is for a change of id that came just after the wait. */
static bool connect_as_root(int fd, const struct sockaddr_un *address)
{
	for (int tries = 0; tries < 2; tries++) {
		await_root();
		if (!connect(fd, (const struct sockaddr *)address, sizeof(*address)))
			return true;
		if (errno != EACCES)
			break;
	}
	return false;
}

static int send_to_service(const struct request *request)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	struct ucred peer;
	socklen_t size = sizeof(peer);
	char path[PATH_MAX];
	int fd;

	if (!folder_path(path, "socket") || strlen(path) >= sizeof(address.sun_path))
		return -1;
	strcpy(address.sun_path, path);
	if ((fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) < 0)
		return -1;
	if (connect_as_root(fd, &address) && !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == 0 &&
	    send(fd, request->data, request->length, MSG_NOSIGNAL) > 0)
		return fd;
	close(fd);
	return -1;
}

/* Closes, sends and frees the request, and has `wanted` check the reply. */
static bool exchange(struct request *request, enum share share, struct wanted *wanted)
{
	long long began_us = microseconds(CLOCK_MONOTONIC), most_us = patience_us(share), waited_us = 0;
	struct pollfd service = {.fd = -1, .events = POLLIN};
	ssize_t length = -1;
	char *reply;
	bool sound;
	int ready;

	if (!close_request(request))
		return false;
	if (most_us >= 1000 || (share != FOR_TASKS && share != FOR_READING)) /* news is worth telling with no wait */
		service.fd = send_to_service(request);
	free(request->data);
	if (service.fd < 0) {
		last_failure = most_us < 1000 ? "the service did not answer in time" : "the service cannot be reached";
		return false;
	}
	do {
		ready = poll(&service, 1, most_us > waited_us ? (most_us - waited_us) / 1000 : 0);
		waited_us = microseconds(CLOCK_MONOTONIC) - began_us;
	} while (ready < 0 && errno == EINTR);
	/* From here on the service's answer fails, which is how it learns that it was late. */
	shutdown(service.fd, SHUT_RD);
	if ((reply = malloc(LARGEST_REPLY)))
		length = recv(service.fd, reply, LARGEST_REPLY, MSG_TRUNC);
	close(service.fd);
	sound = length > 0 && length <= LARGEST_REPLY && parse_reply(reply, length, wanted);
	free(reply);
	if (!sound)
		last_failure = ready ? "the service gave no sound reply" : "the service did not answer in time";
	if (in_foreground() && !sound)
		shared.lost_us += waited_us;
	else if (in_foreground() && waited_us > FAIR_ANSWER_US)
		shared.recent_us += waited_us - FAIR_ANSWER_US;
	return sound;
}

bool tell(struct request *request, enum share share)
{
	struct reading unused;

	return exchange(request, share, &(struct wanted){.cgroup_id = shared.cgroup_id, .whole = &unused});
}

bool read_step(long max_age_ms, struct reading *step, const pid_t *pids, size_t count, struct reading *tasks)
{
	struct reading *drafts = calloc(count + 1, sizeof(*drafts));
	struct wanted wanted = {shared.cgroup_id, 0, drafts, pids, count, drafts + 1};
	struct request request;
	bool sound = false;

	if (drafts && open_request(&request, "read")) {
		if (max_age_ms == ONLY_TASKS)
			FIELD(&request, "only_tasks=%d", 1);
		else
			FIELD(&request, "max_age_ms=%ld", max_age_ms);
		for (size_t i = 0; i < count; i++)
			FIELD(&request, "pid=%d", (int)pids[i]);
		wanted.age_us = microseconds(CLOCK_MONOTONIC) - shared.found_us + shared.wait_ms * 1000;
		sound = exchange(&request, max_age_ms == ONLY_TASKS ? FOR_TASKS : FOR_READING, &wanted);
	}
	if (sound) {
		*step = drafts[0];
		for (size_t i = 0; i < count; i++)
			tasks[i] = drafts[i + 1];
	}
	free(drafts);
	return sound;
}

bool read_node(struct reading *node)
{
	struct reading draft;
	struct wanted wanted = {.age_us = microseconds(CLOCK_BOOTTIME), .whole = &draft};
	struct request request;

	if (!open_request(&request, "node") || !exchange(&request, FOR_READING, &wanted))
		return false;
	*node = draft;
	return true;
}

/*
 * With PrologFlags=Contain, Slurm takes the extern step's energy for the whole job's. One node's unknown energy makes
 * the sum over all unknown, so an earlier reading stands in if it covers nine tenths of the step.
 */
bool energy_of(const struct reading *step, struct energy *energy)
{
	static struct reading last = {{[0 ... FIGURES - 1] = UNKNOWN}};
	uint64_t age_ms = (microseconds(CLOCK_MONOTONIC) - shared.found_us) / 1000, mj;
	const uint64_t *of = last.of;

	if (step)
		last = *step;
	else if (of[METERED_MS] == UNKNOWN || of[METERED_MS] < age_ms / 10 * 9)
		return false;
	if ((mj = of[shared.whole_node_energy ? NODE_MJ : is_extern_step() ? JOB_MJ : SHARE_MJ]) == UNKNOWN)
		return false;
	energy->joules = (mj + 500) / 1000;
	energy->mean_watts = of[METERED_MS] && of[METERED_MS] != UNKNOWN ? (mj + of[METERED_MS] / 2) / of[METERED_MS] : 0;
	energy->watts = shared.whole_node_energy && of[NODE_WATTS] != UNKNOWN ? of[NODE_WATTS] : energy->mean_watts;
	return true;
}
