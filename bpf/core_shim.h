/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the logic needs of its loader, for libbpf: helpers, map syntax, and the kernel's types by CO-RE. */

typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef long long int64_t;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
/* The verifier checks a global function once, not at every call in every turn of a loop. */
#define FUNCTION __attribute__((noinline))
#ifdef SCALAR_ARGUMENTS
#include "scalar_calls.h"
#else
#define BY_POINTER FUNCTION
#define BY_ADDRESS(name) FUNCTION int name
#endif
#define LOOP _Pragma("clang loop unroll(disable)")
#define ADD_ANY(field, amount) ((amount) ? ADD(field, amount) : (void)0)
#define WITH_ITERATOR /* BCC lacks it, and so does without families and traffic */

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_map_update_elem)(void *map, const void *key, const void *value, uint64_t flags) = (void *)2;
static long (*const bpf_map_delete_elem)(void *map, const void *key) = (void *)3;
static uint32_t (*const bpf_get_smp_processor_id)(void) = (void *)8;
static uint64_t (*const bpf_get_current_pid_tgid)(void) = (void *)14;
static uint64_t (*const bpf_get_current_task)(void) = (void *)35;
static uint64_t (*const bpf_get_current_cgroup_id)(void) = (void *)80;
static long (*const bpf_probe_read_user)(void *to, uint32_t size, const void *from) = (void *)112;
static long (*const bpf_probe_read_kernel)(void *to, uint32_t size, const void *from) = (void *)113;
static long (*const bpf_probe_read_kernel_str)(void *to, uint32_t size, const void *from) = (void *)115;
static uint64_t (*const bpf_ktime_get_boot_ns)(void) = (void *)125;
static long (*const bpf_seq_write)(void *seq, const void *data, uint32_t size) = (void *)127;
static long (*const bpf_ringbuf_output)(void *ring, void *data, uint64_t size, uint64_t flags) = (void *)130;
static uint64_t (*const bpf_ringbuf_query)(void *ring, uint64_t what) = (void *)134;
static long (*const bpf_for_each_map_elem)(void *map, void *callback, void *context, uint64_t flags) = (void *)164;
static void *(*const bpf_map_lookup_percpu_elem)(void *map, const void *key, uint32_t cpu) = (void *)195;
#ifdef DIRECT_READS
extern void *bpf_rdonly_cast(const void *address, uint32_t type) __attribute__((section(".ksyms")));
#endif

/* A pointer as a plain number. The verifier forgets the type of what has been negated. */
INLINE uint64_t number(const void *pointer)
{
	uint64_t value = (uint64_t)pointer;

	asm volatile("%0 = -%0; %0 = -%0" : "+r"(value));
	return value;
}

/* Only the fields that are used. libbpf finds where the running kernel keeps them, at up to 1 ms for each type. */
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
typedef struct { int counter; } atomic_t;
typedef struct { long long counter; } atomic64_t;
struct timespec64 { int64_t tv_sec; };
struct kernfs_node { uint64_t id; void *priv; };
struct cgroup_subsys_state { struct cgroup *cgroup; struct cgroup_subsys_state *parent; struct cgroup_subsys *ss; uint64_t serial_nr; };
struct cgroup_root { int hierarchy_id; };
struct cgroup { struct cgroup_subsys_state self; struct kernfs_node *kn; struct cgroup_root *root; struct cgroup_subsys_state *subsys[1]; };
struct css_set { struct cgroup *dfl_cgrp; struct cgroup_subsys_state *subsys[1]; };
struct ns_common { unsigned int inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { unsigned int level; struct upid numbers[1]; };
struct percpu_counter { int64_t count; };
struct mm_rss_stat { atomic64_t count[4]; };
struct mm_struct {
	unsigned long hiwater_rss, hiwater_vm, total_vm, arg_start, arg_end;
	struct percpu_counter rss_stat[4];
	atomic64_t hugetlb_usage, pgtables_bytes;
	struct task_struct *owner;
};
struct mm_struct___atomic { struct mm_rss_stat rss_stat; };
struct list_head { struct list_head *next; };
struct signal_struct { struct list_head thread_head; atomic_t live; int group_exit_code; unsigned int flags; unsigned long maxrss; struct mm_struct *oom_mm; };
struct sched_entity { uint64_t sum_exec_runtime; };
struct task_io_accounting { uint64_t rchar, wchar, read_bytes, write_bytes, cancelled_write_bytes; };
struct thread_info { uint32_t cpu; };
struct task_struct {
	struct thread_info thread_info;
	struct files_struct *files;
	unsigned int flags;
	int tgid, exit_code, wake_cpu;
	uint64_t start_boottime, real_start_time; /* RHEL 8 has the second */
	unsigned long maj_flt;
	uint64_t utime, stime;
	char comm[16];
	struct task_struct *group_leader, *real_parent;
	struct signal_struct *signal;
	struct mm_struct *mm;
	struct css_set *cgroups;
	struct pid *thread_pid;
	struct list_head thread_node;
	struct sched_entity se;
	struct task_io_accounting ioac;
};
struct page_counter { unsigned long watermark; };
struct memcg_vmstats_percpu { unsigned long events[1]; long state_prev[1]; };
struct mem_cgroup { struct cgroup_subsys_state css; struct page_counter memory, swap; struct memcg_vmstats_percpu *vmstats_percpu; };
struct bpf_array { void *pptrs[1]; };
struct files_struct { struct fdtable *fdt; };
struct fdtable { struct file **fd; };
struct file { struct inode *f_inode; uint32_t f_mode; void *private_data; };
struct inode { void *i_private; struct super_block *i_sb; uint16_t i_mode; };
struct super_block { uint32_t s_dev; struct file_system_type *s_type; };
struct socket { struct sock *sk; };
struct sock { struct sock_common { uint16_t skc_family; } __sk_common; unsigned int __sk_flags_offset[0]; uint16_t sk_type, sk_protocol; uint8_t sk_kern_sock : 1; };
struct aio_kiocb { struct kiocb { struct file *ki_filp; int ki_flags; } rw; struct kioctx *ki_ctx; };
struct io_uring_task { struct task_struct *task; };
struct io_kiocb { struct file *file; uint8_t opcode; struct io_cqe { int res; } cqe; struct task_struct *task; struct io_uring_task *tctx; };
struct lruvec { unsigned long flags; };
struct mem_cgroup_per_node { struct lruvec lruvec; struct mem_cgroup *memcg; };
#pragma clang attribute pop
/* The same in every kernel. */
struct bpf_iter_meta { void *seq; uint64_t session_id; };
struct bpf_iter__task { struct bpf_iter_meta *meta; struct task_struct *task; };
enum node_stat_item { NR_ANON_MAPPED = 1, NR_SHMEM, NR_INACTIVE_ANON, NR_ACTIVE_ANON, NR_INACTIVE_FILE };
enum cgroup_subsys_id { memory_cgrp_id = 1 };

#define OFFSET(type, field) __builtin_preserve_field_info(((struct type *)0)->field, 0)
#define HAS_FIELD(type, field) __builtin_preserve_field_info(((struct type *)0)->field, 2)
#define SHIFT(type, field, way) __builtin_preserve_field_info(((struct type *)0)->field, way)
#define READ_BITS(address, type, field) (READ64(address, type, field) << SHIFT(type, field, 4) >> SHIFT(type, field, 5))
#define SIZE(type) __builtin_preserve_type_info(*(struct type *)0, 1)
#define TYPE_ID(type) __builtin_btf_type_id(*(type *)0, 1)
#define ENUM(type, name) __builtin_preserve_enum_value(*(enum type *)name, 1)
#define STAT_ITEM(name) ENUM(node_stat_item, name)
#define HUGETLB_PAGES(mm) (HAS_FIELD(mm_struct, hugetlb_usage) ? READ64(mm, mm_struct, hugetlb_usage) : 0)

/* Bit fields until bf9765145b85 "sock: Make sk_protocol a 16-bit value" (5.6), and so in RHEL 8. */
#define SOCK_NUMBER(address, field, plain) (HAS_FIELD(sock, __sk_flags_offset) ? READ_BITS(address, sock, field) : (plain))

#define START_TIME_OFFSET \
	(HAS_FIELD(task_struct, start_boottime) ? OFFSET(task_struct, start_boottime) : OFFSET(task_struct, real_start_time))

/* f1a7941243c1 "mm: convert mm's rss stats into percpu_counter" (6.2) */
#define RSS_OFFSET(index) \
	(HAS_FIELD(mm_struct___atomic, rss_stat.count) ? OFFSET(mm_struct___atomic, rss_stat.count) + 8 * (index) : \
	 OFFSET(mm_struct, rss_stat) + SIZE(percpu_counter) * (index) + OFFSET(percpu_counter, count))

#define MAP(name, kind, key_type, value_type, entries, map_flag) \
	struct { int (*type)[kind]; int (*max_entries)[entries]; int (*map_flags)[map_flag]; \
		 int (*key_size)[sizeof(key_type)]; int (*value_size)[sizeof(value_type)]; } name SEC(".maps");
#define HASH_MAP(name, key_type, value_type, entries) MAP(name, 1, key_type, value_type, entries, 1 /* NO_PREALLOC */)
#define PER_CPU_VALUE(name, value_type) MAP(name, 6, uint32_t, value_type, 1, 0)
#define MAPPED_ARRAY(name, value_type, entries) MAP(name, 2, uint32_t, value_type, entries, 1024 /* MMAPABLE */)

/* loader.py gives it the model of a ring. Given one here, libbpf 0.3 would close descriptor 0 whenever a load failed. */
#define RING_ARRAY(name, entries) \
	struct { int (*type)[12]; int (*max_entries)[entries]; int (*key_size)[4]; int (*value_size)[4]; } name SEC(".maps");

#define LOOKUP(map, key) bpf_map_lookup_elem(&map, key)
#define INSERT(map, key, value) bpf_map_update_elem(&map, key, value, 1 /* BPF_NOEXIST */)
#define DELETE(map, key) bpf_map_delete_elem(&map, key)

/*
 * A hash map with a small preallocated one in front, which takes the entries while it has room. Allocating and freeing
 * entries one by one doubles the cost of the fork hooks, and preallocating all would take 46 MB of every node. A look
 * into the large map misses the cache, so it is skipped while nothing has spilled there.
 *
 * Two CPUs that add one key just as the pool fills can both succeed. Where that matters, use INSERT and DELETE.
 */
#define POOLED_MAP(name, key_type, value_type, entries) \
	HASH_MAP(name, key_type, value_type, entries) \
	MAP(name##_pool, 1, key_type, value_type, (entries) / 32, 0) \
	static int64_t name##_spilled;
#define SPILLED(map, key) (FRESH(map##_spilled) ? LOOKUP(map, key) : 0)
#define POOLED_LOOKUP(map, key) (LOOKUP(map##_pool, key) ?: SPILLED(map, key))
#define POOLED_INSERT(map, key, value) ({ \
	int error_ = SPILLED(map, key) ? ALREADY_THERE : INSERT(map##_pool, key, value); \
	if (error_ && error_ != ALREADY_THERE) { \
		ADD(map##_spilled, 1); \
		if ((error_ = INSERT(map, key, value))) \
			ADD(map##_spilled, -1); \
	} \
	error_; })
#define POOLED_EACH(map, callback) do { \
	bpf_for_each_map_elem(&map##_pool, callback, 0, 0); \
	if (FRESH(map##_spilled)) \
		bpf_for_each_map_elem(&map, callback, 0, 0); \
	} while (0)
#define POOLED_DELETE(map, key) ({ \
	int error_ = DELETE(map##_pool, key); \
	if (error_ && !(error_ = DELETE(map, key))) \
		ADD(map##_spilled, -1); \
	error_; })
