/*
 * What slurmstepd does with a gather plugin, on Slurm's own library and with no daemon.
 * Usage: stepd STOCK_PLUGIN STEP_CGROUP TASKS COMMAND..., with SLURM_CONF set. It makes STEP_CGROUP/user/task_N.
 *
 * With WAIT_FOR_CHILDREN set, a task ends when its cgroup is empty, as with srun's option. WITH_GPU_TRES adds the TRES
 * gres/gpu, gres/gpumem and gres/gpuutil, with the ids 1003, 1002 and 1001.
 *
 * The line "s" on its input polls as sstat does, and any other line as the timer does. At the end of its input the
 * tasks' input ends too. Each poll, and the step's end, prints "= CPU_SECONDS SCANS WAITED_MS FRAME": its own CPU time,
 * the /proc scans so far, the time-outs that the launching thread has sat out, and the sum of the records in hex.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <slurm/slurm.h>
#include <slurm/slurmdb.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MOST_PIDS 16384
#define MOST_TASKS 1024
#define PROTOCOL (slurm_api_version() >> 16 << 8)
#define NEED(condition) ((condition) ? (void)0 : (perror(#condition), _exit(1)))

/* Exported by libslurmfull, but in no installed header. */
void *slurm_xcalloc(size_t count, size_t size, bool clear, bool try, const char *file, int line, const char *function);
int assoc_mgr_post_tres_list(void *list);
int acct_gather_conf_init(void);
int acct_gather_energy_g_set_data(int kind, void *data);
int jobacct_gather_init(void);
int jobacct_gather_fini(void);
int jobacct_gather_startpoll(uint16_t seconds);
int jobacct_gather_endpoll(void);
int jobacct_gather_set_proctrack_container_id(uint64_t id);
int jobacct_gather_add_task(pid_t pid, void *id, int poll);
void *jobacct_gather_stat_task(pid_t pid, bool poll);
void *jobacct_gather_remove_task(pid_t pid);
void *jobacctinfo_create(void *id);
int jobacctinfo_setinfo(void *record, int kind, void *data, uint16_t protocol);
void jobacctinfo_aggregate(void *sum, void *record);
void jobacctinfo_destroy(void *record);

static const char *step;
static pid_t pids[MOST_TASKS];
static int tasks, scans, waited_ms, tasks_input[2];

/* The stock plugin finds this one in place of slurmstepd's. Like proctrack/cgroup, it reads the cgroups' lists. */
int proctrack_g_get_pids(uint64_t container, pid_t **found, int *count)
{
	*found = slurm_xcalloc(MOST_PIDS, sizeof(pid_t), false, false, __FILE__, __LINE__, __func__);
	*count = 0;
	scans++;
	for (int rank = 0; rank < tasks; rank++) {
		char path[4096];
		FILE *file;

		snprintf(path, sizeof(path), "%s/user/task_%d/cgroup.procs", step, rank);
		NEED(file = fopen(path, "r"));
		while (*count < MOST_PIDS && fscanf(file, "%d", *found + *count) == 1)
			++*count;
		fclose(file);
	}
	return 0;
}

/* Our plugins find this one in place of libc's. */
int poll(struct pollfd *fds, nfds_t count, int ms)
{
	int ready = ppoll(fds, count, ms < 0 ? NULL : &(struct timespec){ms / 1000, ms % 1000 * 1000000L}, NULL);

	if (!ready && gettid() == getpid())
		waited_ms += ms;
	return ready;
}

static double cpu_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static void join(const char *folder, pid_t pid)
{
	char path[4200];
	FILE *file;

	snprintf(path, sizeof(path), "%s/cgroup.procs", folder);
	NEED((file = fopen(path, "w")) && fprintf(file, "%d", pid) > 0 && !fclose(file));
}

static void print(double spent_s, void *sum)
{
	int file = memfd_create("frame", 0);
	unsigned char frame[16384];
	ssize_t length;

	NEED(!jobacctinfo_setinfo(sum, JOBACCT_DATA_PIPE, &file, PROTOCOL));
	length = pread(file, frame, sizeof(frame), 0);
	printf("= %.9f %d %d ", spent_s, scans, waited_ms);
	for (ssize_t i = 0; i < length; i++)
		printf("%02x", frame[i]);
	printf("\n");
	fflush(stdout);
	close(file);
	jobacctinfo_destroy(sum);
}

static void *serve(void *unused)
{
	for (char line[8]; fgets(line, sizeof(line), stdin);) {
		void *sum = jobacctinfo_create(NULL), *record;
		double began_s = cpu_s(), spent_s = 0;

		if (*line != 's') {
			jobacct_gather_remove_task(-1); /* there is no such task, so it only polls */
			spent_s = cpu_s() - began_s;
		}
		for (int rank = 0; rank < tasks && !spent_s; rank++)
			if ((record = jobacct_gather_stat_task(pids[rank], !rank))) {
				jobacctinfo_aggregate(sum, record);
				jobacctinfo_destroy(record);
			}
		print(spent_s ? spent_s : cpu_s() - began_s, sum);
	}
	close(tasks_input[1]);
	return unused;
}

static void start_slurm(const char *stock)
{
	static char *types[] = {"cpu", "mem", "energy", "node", "billing", "fs", "vmem", "pages", "gres", "gres", "gres"};
	static char *names[11] = {[5] = "disk", [8] = "gpu", "gpumem", "gpuutil"};
	static slurmdb_tres_rec_t tres[11];
	void (*start_stock)(long ticks_per_s);
	void *table;

	NEED(getenv("SLURM_CONF")); /* with no file, Slurm would ask DNS for a controller */
	slurm_init(getenv("SLURM_CONF"));
	table = slurm_list_create(NULL);
	for (int i = 0; i < (getenv("WITH_GPU_TRES") ? 11 : 8); i++) {
		tres[i] = (slurmdb_tres_rec_t){.id = i < 8 ? i + 1 : 1011 - i, .type = types[i], .name = names[i]};
		slurm_list_append(table, &tres[i]);
	}
	assoc_mgr_post_tres_list(table);
	NEED(!acct_gather_conf_init() && !jobacct_gather_init());
	acct_gather_energy_g_set_data(ENERGY_DATA_STEP_PTR, NULL);
	NEED(start_stock = dlsym(dlopen(stock, RTLD_LAZY), "jag_common_init"));
	start_stock(sysconf(_SC_CLK_TCK));
	NEED(!jobacct_gather_startpoll(0) && !jobacct_gather_set_proctrack_container_id(1));
}

static void launch(char **command)
{
	char path[4096], text[16];
	int hold[2];

	NEED(!pipe2(hold, O_CLOEXEC) && !pipe2(tasks_input, O_CLOEXEC));
	for (int rank = 0; rank < tasks; rank++) {
		snprintf(path, sizeof(path), "%s/user/task_%d", step, rank);
		NEED(!mkdir(path, 0755) && (pids[rank] = fork()) >= 0);
		if (!pids[rank]) {
			close(hold[1]);
			snprintf(text, sizeof(text), "%d", rank);
			NEED(!read(hold[0], path, 1) && !dup2(tasks_input[0], 0) && !setenv("SLURM_PROCID", text, 1));
			NEED(!execvp(command[0], command));
		}
		join(path, pids[rank]);
	}
	for (int rank = 0; rank < tasks; rank++)
		NEED(!jobacct_gather_add_task(pids[rank], (uint32_t[8]){rank}, rank == tasks - 1));
	close(hold[1]);
}

static bool is_empty(int rank)
{
	char path[4096];
	bool empty;
	FILE *file;

	snprintf(path, sizeof(path), "%s/user/task_%d/cgroup.procs", step, rank);
	NEED(file = fopen(path, "r"));
	empty = fgetc(file) == EOF;
	fclose(file);
	return empty;
}

static pid_t wait_for_children(int *status, struct rusage *usage)
{
	static struct rusage usages[MOST_TASKS];
	static enum { RUNNING, REAPED, ENDED } states[MOST_TASKS];

	for (int left = 1; left; usleep(1000)) {
		left = 0;
		for (int rank = 0; rank < tasks; rank++)
			if (states[rank] == RUNNING && wait4(pids[rank], status, WNOHANG, &usages[rank]) > 0)
				states[rank] = REAPED;
		for (int rank = 0; rank < tasks; left += states[rank++] != ENDED)
			if (states[rank] == REAPED && is_empty(rank)) {
				states[rank] = ENDED;
				*usage = usages[rank];
				return pids[rank];
			}
	}
	return 0;
}

static pid_t wait_for_task(int *status, struct rusage *usage)
{
	return getenv("WAIT_FOR_CHILDREN") ? wait_for_children(status, usage) : wait3(status, 0, usage);
}

int main(int argc, char **argv)
{
	char path[4096];
	struct rusage usage;
	pthread_t server;
	double began_s;
	void *sum, *record;
	int status, failed = 0;

	NEED(argc > 4 && (tasks = atoi(argv[3])) <= MOST_TASKS);
	snprintf(path, sizeof(path), "%s/slurm", step = argv[2]);
	join(path, getpid());
	start_slurm(argv[1]);
	launch(argv + 4);
	NEED(!pthread_create(&server, NULL, serve, NULL));
	sum = jobacctinfo_create(NULL);
	began_s = cpu_s();
	for (pid_t pid; (pid = wait_for_task(&status, &usage)) > 0; failed |= status) {
		NEED(record = jobacct_gather_remove_task(pid));
		jobacctinfo_setinfo(record, JOBACCT_DATA_RUSAGE, &usage, PROTOCOL);
		jobacctinfo_aggregate(sum, record);
		jobacctinfo_destroy(record);
	}
	pthread_join(server, NULL);
	jobacct_gather_endpoll();
	jobacct_gather_fini();
	print(cpu_s() - began_s, sum);
	_exit(!!failed);
}
