/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the logic needs of its loader, for BCC: map syntax, and the kernel's types from its headers. */

#include <linux/cgroup-defs.h>
#include <linux/kernfs.h>
#include <linux/mm_types.h>
#include <linux/pid_namespace.h>
#include <linux/sched.h>
#include <linux/sched/signal.h>

#define INLINE static inline __attribute__((always_inline))
/* BCC cannot link one BPF function to another, so the verifier walks every call; shorter loops make that bearable. */
#define FUNCTION INLINE
#define BY_POINTER INLINE
#define BY_ADDRESS(name) INLINE int name
#define ADD_ANY ADD /* with no branch */
#define CGROUP_DEPTH 32
/* Copies a value onto itself, after which the verifier no longer keeps a path apart for each value that it may have. */
#define FORGET(pointer) bpf_probe_read_kernel(pointer, sizeof(*(pointer)), pointer)
#define LOOP _Pragma("clang loop unroll(disable)")

#define OFFSET(type, field) __builtin_offsetof(struct type, field)
#define SIZE(type) sizeof(struct type)

/* C cannot ask whether a field exists, so bcc_loader.py looks in the headers. */
#define START_TIME_OFFSET OFFSET(task_struct, START_TIME_FIELD)

/* f1a7941243c1 "mm: convert mm's rss stats into percpu_counter" (6.2): an array of those, or else a struct of longs. */
#define RSS_BYTES sizeof(((struct mm_struct *)0)->rss_stat)
#define RSS_OFFSET(index) \
	(OFFSET(mm_struct, rss_stat) + RSS_BYTES / NR_MM_COUNTERS * (index) + \
	 (RSS_BYTES == NR_MM_COUNTERS * sizeof(long) ? 0 : OFFSET(percpu_counter, count)))

#ifdef CONFIG_HUGETLB_PAGE
#define HUGETLB_PAGES(mm) READ64(mm, mm_struct, hugetlb_usage)
#else
#define HUGETLB_PAGES(mm) 0
#endif

/*
 * A raw tracepoint's program that uses a map without preallocation raises a kernel warning, which panic_on_warn makes
 * fatal. 96da3f7d489d "bpf: Remove tracing program restriction on map types" (6.1) ended that, in the series that brought
 * this header.
 */
#if __has_include(<linux/bpf_mem_alloc.h>)
#define HASH_FLAGS BPF_F_NO_PREALLOC
#else
#define HASH_FLAGS 0
#endif

/* BCC rewrites a map's methods only in the main file and outside macros, so tracker.bcc.c defines these functions. */
#define ACCESSORS(name) \
	INLINE void *lookup_##name(void *key); \
	INLINE long insert_##name(void *key, void *value); \
	INLINE long delete_##name(void *key);
#define HASH_MAP(name, key_type, value_type, entries) \
	BPF_F_TABLE("hash", key_type, value_type, name, entries, HASH_FLAGS); ACCESSORS(name)
#define PER_CPU_VALUE(name, value_type) BPF_PERCPU_ARRAY(name, value_type, 1); ACCESSORS(name)
#define MAPPED_ARRAY(name, value_type, entries) \
	BPF_F_TABLE("array", uint32_t, value_type, name, entries, 1024 /* MMAPABLE */); ACCESSORS(name)
#define RING_ARRAY(name, entries) \
	BPF_RINGBUF_OUTPUT(ring_model, 16); BPF_ARRAY_OF_MAPS(name, "ring_model", entries); ACCESSORS(name)

#define LOOKUP(map, key) lookup_##map(key)
#define INSERT(map, key, value) insert_##map(key, value)
#define DELETE(map, key) delete_##map(key)

/* No pool here: every function is inlined, so each extra branch multiplies the verifier's work. */
#define POOLED_MAP HASH_MAP
#define POOLED_LOOKUP LOOKUP
#define POOLED_INSERT INSERT
#define POOLED_DELETE DELETE
