/*
 * A stand-in for libnvidia-ml.so.1, driven by the files that gpus.py writes in the folder $STAND_IN_GPUS:
 *
 *     devices      a line each: PARENT INSTANCE SMS MINOR MILLIWATTS MILLIJOULES SINCE_US (PARENT is -1 for a whole GPU)
 *     use/NAME     one process on one device: DEVICE PID LIST BYTES PERCENT PEAK_BYTES (LIST is c, g or m)
 *     fault/CALL   what that call returns, or "hang" to block for as long as it says so; CALL.DEVICE for one device
 *     log          gets a line at each init, shutdown and hang
 *
 * A process is on its device for as long as it lives. Build with -DWITHOUT_x to leave out a function.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, MOST = 64 };
typedef unsigned long long u64;
typedef uintptr_t handle; /* a device's line number, from 1 */

struct device { int parent, instance, sms, minor; u64 milliwatts, millijoules, since_us; };
struct use { int device, pid; char list; u64 bytes; unsigned percent; u64 peak; };
struct process { unsigned pid; u64 bytes; unsigned instance, compute_instance; };
struct sample { unsigned pid; u64 time_us; unsigned sm, memory, encoder, decoder; };
struct accounting { unsigned gpu, memory; u64 peak, time, start; unsigned running, reserved[5]; };
struct attributes { unsigned sms, others[7]; u64 mib; };
struct metrics { unsigned version, count; double *first, *second; unsigned id; int code; double value; };

static struct device devices[MOST];
static struct use uses[MOST];
static int device_count, use_count;

static const char *path(const char *folder, const char *name)
{
	static char text[4096];

	snprintf(text, sizeof(text), "%s/%s%s", getenv("STAND_IN_GPUS") ?: "/nonexistent", folder, name);
	return text;
}

static void note(const char *event)
{
	int fd = open(path("", "log"), O_WRONLY | O_APPEND);

	dprintf(fd, "%s %d\n", event, getpid());
	close(fd);
}

static u64 now_us(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
}

static int fault(const char *name)
{
	for (int turn = 0; turn < 30000; turn++) {
		FILE *file = fopen(path("fault/", name), "r");
		char word[16] = "";

		if (!file)
			return 0;
		fgets(word, sizeof(word), file);
		fclose(file);
		if (strcmp(word, "hang"))
			return atoi(word);
		if (!turn)
			note("hang");
		usleep(10000);
	}
	return 999;
}

static int lives(int pid)
{
	char name[32], target[1];

	snprintf(name, sizeof(name), "/proc/%d", pid);
	if (access(name, F_OK))
		return 0;
	strcat(name, "/exe"); /* a zombie has none, and another user's is closed */
	return readlink(name, target, 1) > 0 || geteuid();
}

static int load(void)
{
	FILE *file = fopen(path("", "devices"), "r");
	DIR *folder;

	if (!file)
		return NO_DRIVER;
	device_count = use_count = 0;
	for (struct device *d = devices; device_count < MOST && fscanf(file, "%d %d %d %d %llu %llu %llu", &d->parent,
	     &d->instance, &d->sms, &d->minor, &d->milliwatts, &d->millijoules, &d->since_us) == 7; d++)
		device_count++;
	fclose(file);
	folder = opendir(path("use", ""));
	for (struct dirent *entry; folder && use_count < MOST && (entry = readdir(folder));) {
		struct use *u = &uses[use_count];

		if (entry->d_name[0] == '.' || !(file = fopen(path("use/", entry->d_name), "r")))
			continue;
		if (fscanf(file, "%d %d %c %llu %u %llu", &u->device, &u->pid, &u->list, &u->bytes, &u->percent, &u->peak) == 6)
			use_count += lives(u->pid);
		fclose(file);
	}
	if (folder)
		closedir(folder);
	return 0;
}

static int enter(const char *call, handle h)
{
	char one[128], any[32];

	snprintf(one, sizeof(one), "%s.%d", call, (int)h - 1);
	snprintf(any, sizeof(any), "any.%d", (int)h - 1);
	return fault(call) ?: fault(one) ?: fault(any) ?: load();
}

#define ENTER(h) do { int code = enter(__func__, h); if (code) return code; } while (0)
#define GETTER(name, type, value) int nvmlDeviceGet##name(handle h, type *out) { ENTER(h); *out = (value); return 0; }
#define WHOLE_ONLY(h) do { if (devices[h - 1].parent >= 0 || child(h - 1, 0)) return NOT_SUPPORTED; } while (0)

static handle child(int parent, int index)
{
	for (int i = 0; i < device_count; i++)
		if (devices[i].parent == parent && !index--)
			return i + 1;
	return 0;
}

static unsigned busy(handle h)
{
	unsigned sum = 0;

	for (int i = 0; i < use_count; i++)
		sum += uses[i].device == h - 1 ? uses[i].percent : 0;
	return sum > 100 ? 100 : sum;
}

static int list(handle h, char kind, unsigned *count, struct process *out)
{
	unsigned room = *count;

	*count = 0;
	for (int i = 0; i < use_count; i++)
		if (uses[i].device == h - 1 && uses[i].list == kind && (*count)++ < room)
			out[*count - 1] = (struct process){uses[i].pid, uses[i].bytes, devices[h - 1].instance, 0};
	return *count > room ? TOO_SMALL : 0;
}

const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlInitWithFlags(unsigned flags) { note("init"); ENTER(0); return 0; }
int nvmlShutdown(void) { ENTER(0); note("shutdown"); return 0; }

int nvmlDeviceGetCount_v2(unsigned *count)
{
	ENTER(0);
	for (*count = 0; child(-1, *count);)
		++*count;
	return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out)
{
	ENTER(*out = child(-1, index));
	return *out ? 0 : INVALID;
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle h, unsigned index, handle *out)
{
	ENTER(h);
	return (*out = child(h - 1, index)) ? 0 : NOT_FOUND;
}

int nvmlDeviceGetUUID(handle h, char *out, unsigned size)
{
	ENTER(h);
	snprintf(out, size, "%s-%d", devices[h - 1].parent < 0 ? "GPU" : "MIG", (int)h - 1);
	return 0;
}

int nvmlDeviceGetName(handle h, char *out, unsigned size)
{
	ENTER(h);
	snprintf(out, size, devices[h - 1].parent < 0 ? "Stand-in" : "Stand-in MIG");
	return 0;
}

int nvmlDeviceGetMigMode(handle h, unsigned *now, unsigned *pending) { ENTER(h); *now = *pending = !!child(h - 1, 0); return 0; }
int nvmlDeviceGetTemperature(handle h, unsigned sensor, unsigned *out) { ENTER(h); *out = 55; return 0; }
int nvmlDeviceGetMemoryInfo(handle h, u64 *out) { ENTER(h); *out = 16ULL << 30; return 0; }
int nvmlDeviceGetUtilizationRates(handle h, unsigned *out) { ENTER(h); WHOLE_ONLY(h); *out = busy(h); return 0; }
GETTER(MaxMigDeviceCount, unsigned, 7)
GETTER(MinorNumber, unsigned, devices[h - 1].minor)
GETTER(GpuInstanceId, unsigned, devices[h - 1].instance)
GETTER(Attributes_v2, struct attributes, (struct attributes){devices[h - 1].sms})
GETTER(PowerUsage, unsigned, devices[h - 1].milliwatts)
#ifndef WITHOUT_nvmlDeviceGetTotalEnergyConsumption
GETTER(TotalEnergyConsumption, u64,
       devices[h - 1].millijoules + devices[h - 1].milliwatts * (now_us(CLOCK_MONOTONIC) - devices[h - 1].since_us) / 1000000)
#endif

#define LIST(name, kind) int nvmlDeviceGet##name(handle h, unsigned *n, struct process *out) { ENTER(h); return list(h, kind, n, out); }
#ifndef WITHOUT_nvmlDeviceGetComputeRunningProcesses_v3
LIST(ComputeRunningProcesses_v3, 'c')
#endif
LIST(ComputeRunningProcesses_v2, 'c')
LIST(GraphicsRunningProcesses_v3, 'g')
LIST(MPSComputeRunningProcesses_v3, 'm')

#ifndef WITHOUT_nvmlDeviceGetProcessUtilization
int nvmlDeviceGetProcessUtilization(handle h, struct sample *out, unsigned *count, u64 since_us)
{
	unsigned room = *count;

	ENTER(h);
	WHOLE_ONLY(h);
	*count = 0;
	for (int i = 0; i < use_count; i++)
		if (uses[i].device == h - 1 && uses[i].percent && (*count)++ < room)
			out[*count - 1] = (struct sample){uses[i].pid, now_us(CLOCK_REALTIME), uses[i].percent};
	if (!*count)
		return NOT_FOUND;
	if (!out)
		*count += 8;
	return *count > room ? TOO_SMALL : 0;
}
#endif

int nvmlDeviceGetAccountingStats(handle h, unsigned pid, struct accounting *out)
{
	ENTER(h);
	for (int i = 0; i < use_count; i++)
		if (uses[i].device == h - 1 && uses[i].pid == pid && uses[i].peak) {
			*out = (struct accounting){.peak = uses[i].peak, .running = 1};
			return 0;
		}
	return NOT_SUPPORTED;
}

int nvmlGpmSampleAlloc(double **out) { ENTER(0); *out = malloc(sizeof(double)); return 0; }

int nvmlGpmMigSampleGet(handle h, unsigned instance, double *out)
{
	ENTER(h);
	for (int i = 0; i < device_count; i++)
		if (devices[i].parent == h - 1 && devices[i].instance == instance)
			*out = busy(i + 1);
	return 0;
}

int nvmlGpmMetricsGet(struct metrics *get)
{
	ENTER(0);
	get->code = get->id == 1 ? 0 : NOT_SUPPORTED;
	get->value = *get->second;
	return 0;
}
