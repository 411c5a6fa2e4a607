/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the kernel programs and Python share. cffi parses this file too, so it holds only plain declarations. */

#define WATCH_SLOTS 8192      /* a power of two; slot 0 is the node's own */
#define WATCHES_PER_CGROUP 4
#define CHAIN_LENGTH 8        /* a power of two: the most watches that one process counts towards */
#define ARGV_BYTES 1024
#define BUSY_CPUS 4           /* a power of two */
#define CHARGE_BATCH_PAGES 64 /* the kernel's MEMCG_CHARGE_BATCH */
#define MOST_FILESYSTEMS 64  /* of one step */
#define FOUNDER_KEY 0x4000000000000000 /* plus a pid, in place of a cgroup's id: the first process of a family */

enum watch_flag {
	WATCH_EVENTS = 1,    /* has a ring buffer */
	WATCH_CHANGES = 2,   /* its memory is followed by changes.h */
	WATCH_OWN_MEMCG = 4, /* the memory controller is on for this cgroup */
	WATCH_LIST = 8,      /* the iterator writes a row for each process */
	WATCH_ADOPT = 16,    /* the iterator enrols what it finds here */
	WATCH_FAMILY = 32,   /* has no cgroup, and is inherited at fork. Slot 0: the node has had such a watch */
	WATCH_BATCHES = 64,  /* its memory is followed by batches.h */
	WATCH_MEMORY_ONLY = 128,
	WATCH_FILESYSTEMS = 256
};

enum direction { READING, WRITING };

enum event_kind { EVENT_START = 1, EVENT_EXEC, EVENT_END, EVENT_FREED, EVENT_LEFT, EVENT_ALARM, EVENT_ROW };
enum event_flag { EVENT_OOM_VICTIM = 1, EVENT_ARGV_TRUNCATED = 2, EVENT_AT_OWN_PEAK = 4 };

struct counters {
	int64_t rchar; /* signed, since traffic.h may take back what a living thread has counted twice */
	int64_t wchar;
	uint64_t read_bytes;
	uint64_t write_bytes;
	uint64_t cancelled_write_bytes;
	uint64_t maj_flt;
	uint64_t runtime_ns;
	uint64_t user_ns; /* these two are sampled at ticks, and serve only to divide the run time */
	uint64_t system_ns;
};

/* Zeroed by the reader, then filled by its pass of the iterator. */
struct living {
	struct counters counters;
	uint64_t anon_pages;
	uint64_t vm_pages;
	uint64_t table_kib; /* page tables */
	uint64_t resident_pages; /* the sum of the processes' peaks, swap and hugetlb pages, and again of their mapped files */
	uint64_t socket_bytes[2]; /* by direction */
	uint64_t pass_id;
	uint64_t reader_task; /* the reader's task_struct, once it has been recognised */
	uint32_t processes;
	uint32_t busy_threads;
	uint32_t busy_cpu[BUSY_CPUS]; /* where some of the threads that ran since the last pass ran */
};

/*
 * One collector's interest in one cgroup and all below it, or in a family of processes. Watches sit in an array that
 * Python maps, so that it can change one field without racing the kernel for the others.
 */
struct watch {
	/* Written by Python. */
	uint32_t handle; /* generation * WATCH_SLOTS + slot, or 0 if free. Slot 0: changes whenever any watch does */
	uint32_t flags;
	uint32_t step;   /* of a task's watch: the handle of its step's */
	uint32_t pid_ns; /* pids are reported as this namespace sees them */
	uint64_t reader; /* pid_ns << 32 | tid of the thread that reads the iterator. Slot 0: of one that adopts */
	int64_t alarm_pages;
	int64_t anon_bias;
	int64_t shmem_bias;
	uint64_t cgroup_id;
	uint64_t prover; /* slot 0 only: the thread, named as a reader is, whose memory it follows by the method in its flags */

	/* Written on the page-fault path, so on a cache line of their own. */
	int64_t anon_pages;
	int64_t shmem_pages;
	int64_t lazy_pages;
	int64_t peak_pages;
	int64_t interval_peak_pages;
	int64_t gross_peak_pages; /* with the lazily freed */
	int64_t dated_pages;      /* the level, within 1% of the peak, that the next two are of */
	uint64_t peak_ns;

	int64_t peak_shmem_pages;
	int64_t largest_unseen_pages;
	uint64_t charged_peak_pages; /* these two: the memcg's own, as of the last sweep */
	uint64_t swap_peak_pages;
	uint64_t alarm_sent;
	uint64_t crowded; /* some chain or map had no room for it */
	uint64_t woken;   /* since Python last drained the ring buffer and cleared this */
	uint64_t threads; /* ever started, beside the first of each process */

	uint32_t highest_slot; /* these four: slot 0 only, and written by Python */
	int gathered_pages;     /* how many a CPU may gather before it passes them on */
	uint32_t tried;         /* WATCH_CHANGES and WATCH_BATCHES */
	uint32_t proven;
	uint64_t has_seen_a_charge; /* slot 0 only */

	uint64_t started;
	int64_t running;
	int64_t most_running;
	uint64_t left;
	uint64_t lost;     /* events that found the ring buffer full */
	uint64_t untracked; /* forks and exits that found no entry, or no room for one */
	uint64_t unchecked_bytes;
	uint64_t vm_peak_pages;
	uint64_t socket_bytes[2];
	uint64_t elsewhere[2]; /* the bytes of file systems that found no room */
	uint32_t filesystems;
	uint32_t has_uring;
	struct counters ended;
	struct living living;
	uint64_t padding[3]; /* to whole cache lines */
};

/* Where a memcg's counters for one CPU keep what batches.h reads, in bytes. Kernels differ, so Python finds out. */
struct layout {
	uint32_t anon_at;
	uint32_t shmem_at;
	uint32_t lazy_at;
	uint32_t events_at;
	int64_t copy[254];
};

struct filesystem_key {
	uint32_t handle;
	uint32_t device; /* the kernel's dev_t */
};

/* One step's use of one file system, by direction. */
struct filesystem {
	uint64_t ended[2];
	uint64_t living[2]; /* the runs that were going on at this pass of the iterator */
	uint64_t pass_id;
	uint32_t pid;       /* one that used it, and so may see where it is mounted */
	char type[20];
};

struct watchers {
	uint32_t handle[WATCHES_PER_CGROUP];
};

/* Every kind but EXEC and FREED describes the whole process, so a lost event spoils no other. */
struct event {
	uint16_t kind;
	uint16_t flags;
	uint32_t status;
	uint64_t id;
	uint64_t cpu_ns; /* FREED stops here */
	char comm[16];   /* EXEC has argv from here on */
	uint64_t parent;
	uint32_t pid;
	uint32_t task;   /* the handle of the task's watch */
	uint64_t start_ns; /* CLOCK_BOOTTIME */
	uint64_t time_ns;
	int64_t rchar;
	int64_t wchar;
	uint32_t peak_rss_pages;
	uint32_t swap_pages;
	uint32_t file_pages;
	uint32_t hugetlb_pages;
	union {
		uint64_t peak_ns; /* END: when the step's memory peak was */
		struct {
			uint32_t rss_pages;
			uint32_t anon_pages;
		};
	};
};

struct exec_event {
	uint16_t kind;
	uint16_t flags;
	uint32_t argv_bytes;
	uint64_t id;
	uint64_t peak_ns; /* when the step's memory peak was, if that is large enough to have a holder */
	char comm[16];
	char argv[ARGV_BYTES];
};
