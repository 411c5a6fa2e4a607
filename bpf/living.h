/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The task iterator, for libbpf only. It sums the living into their watches, so that Python's work for a sample does
 * not grow with them. Every collector shares the program, and a pass serves only the watches that name its reader.
 *
 * A pass is bound by cache misses, so it loads through the typed pointer, which lets the CPU overlap them.
 */

struct sighting {
	struct counters counters;
	uint64_t vm_pages;
	uint64_t reader_task;
	uint32_t anon_pages;
	uint32_t resident_pages;
	uint32_t table_kib;
	uint16_t cpu;
	uint8_t first_of_process;
	uint8_t busy;
};

/* Whether this pass is that reader's. */
FUNCTION int is_reader(uint64_t reader)
{
	uint64_t pid = READ64(bpf_get_current_task(), task_struct, thread_pid);

	return reader == numbered_at(pid, READ32(pid, pid, level));
}

FUNCTION int recognise_reader(uint32_t handle, uint64_t task)
{
	struct watch *watch = watch_of(handle);

	if (!watch || !is_reader(watch->reader))
		return 0;
	watch->living.reader_task = task;
	return 1;
}

/* Returns the handle if the watch wants rows. */
BY_POINTER int add_sighting(uint32_t handle, struct sighting *seen, struct thread *thread, uint64_t task, uint64_t pass)
{
	struct watch *watch = watch_of(handle);
	struct living *living;

	if (!seen || !thread || !watch || !watch->reader)
		return 0;
	living = &watch->living;
	if (living->reader_task != seen->reader_task && !recognise_reader(handle, seen->reader_task))
		return 0;
	living->counters.rchar += seen->counters.rchar;
	living->counters.wchar += seen->counters.wchar;
	living->counters.read_bytes += seen->counters.read_bytes;
	living->counters.write_bytes += seen->counters.write_bytes;
	living->counters.cancelled_write_bytes += seen->counters.cancelled_write_bytes;
	living->counters.maj_flt += seen->counters.maj_flt;
	living->counters.runtime_ns += seen->counters.runtime_ns;
	living->counters.user_ns += seen->counters.user_ns;
	living->counters.system_ns += seen->counters.system_ns;
	living->anon_pages += seen->anon_pages;
	living->vm_pages += seen->vm_pages;
	living->resident_pages += seen->resident_pages;
	living->table_kib += seen->table_kib;
	living->processes += seen->first_of_process;
	show_traffic(watch, thread, task, pass);
	if (seen->busy)
		living->busy_cpu[living->busy_threads++ & (BUSY_CPUS - 1)] = seen->cpu;
	return watch->flags & WATCH_LIST ? handle : 0;
}

/* `seen` has the thread's figures. Returns the handle of the step that wants a row for it, or 0. */
BY_POINTER int count_thread(uint64_t task, struct sighting *seen, uint64_t pass)
{
	struct thread *thread = POOLED_LOOKUP(threads, &task);
	struct process *process;
	uint32_t listing = 0;
	uint64_t id;

	if (!seen || !thread || thread->exited)
		return 0;
	id = thread->process;
	process = POOLED_LOOKUP(processes, &id);
	if (!process)
		return 0;
	/* The leader speaks for the process's memory; if it has exited, the first other thread of this pass does. */
	if (!seen->first_of_process && seen->vm_pages && process->pass != pass) {
		process->pass = pass;
		seen->first_of_process = 1;
	}
	if (!seen->first_of_process)
		seen->anon_pages = seen->vm_pages = seen->resident_pages = seen->table_kib = 0;
	seen->busy = seen->counters.runtime_ns != thread->seen_ns;
	thread->seen_ns = seen->counters.runtime_ns;
	EACH_HANDLE(i, &process->chain)
		listing |= add_sighting(process->chain.handle[i], seen, thread, task, pass);
	return listing;
}

INLINE void sight(struct task_struct *task, struct sighting *seen)
{
	struct task_struct *leader = task->group_leader;
	struct mm_struct *mm = task->mm;

	*seen = (struct sighting){.reader_task = bpf_get_current_task(), .cpu = task->wake_cpu};
	seen->counters.maj_flt = task->maj_flt;
	seen->counters.runtime_ns = task->se.sum_exec_runtime;
	seen->counters.user_ns = task->utime;
	seen->counters.system_ns = task->stime;
	if (HAS_FIELD(task_struct, ioac.rchar)) {
		seen->counters.rchar = task->ioac.rchar;
		seen->counters.wchar = task->ioac.wchar;
		seen->counters.read_bytes = task->ioac.read_bytes;
		seen->counters.write_bytes = task->ioac.write_bytes;
		seen->counters.cancelled_write_bytes = task->ioac.cancelled_write_bytes;
	}
	if (!mm || (task != leader && leader->mm))
		return;
	seen->anon_pages = rss_pages_of(number(mm), RSS_ANON);
	seen->resident_pages = peak_rss_pages_of(number(mm));
	seen->resident_pages += HUGETLB_PAGES(number(mm)) + rss_pages_of(number(mm), RSS_FILE) + rss_pages_of(number(mm), RSS_SWAP);
	seen->table_kib = READ64(number(mm), mm_struct, pgtables_bytes) >> 10;
	seen->vm_pages = mm->total_vm;
	seen->first_of_process = task == leader;
}

/* A row for each thread. Its counters are its own, plus those of the process's ended threads if it leads. */
BY_POINTER int fill_row(struct event *row, uint64_t task, uint32_t step)
{
	uint64_t mm = READ64(task, task_struct, mm);

	if (!row)
		return 0;
	*row = (struct event){.kind = EVENT_ROW};
	describe(row, process_of(task), task, step);
	if (task != leader_of(task))
		row->cpu_ns = row->rchar = row->wchar = 0;
	row->cpu_ns += runtime_ns_of(task);
	row->rchar += READ64(task, task_struct, ioac.rchar);
	row->wchar += READ64(task, task_struct, ioac.wchar);
	row->rss_pages = total_rss_pages_of(mm);
	row->anon_pages = rss_pages_of(mm, RSS_ANON);
	row->file_pages = rss_pages_of(mm, RSS_FILE);
	row->swap_pages = rss_pages_of(mm, RSS_SWAP);
	RAISE(row->hugetlb_pages, HUGETLB_PAGES(mm));
	RAISE(row->peak_rss_pages, peak_rss_pages_of(mm));
	return 0;
}

/* These three are not inlined: with the calls below, the stack has no room for what they hold at once. */
static FUNCTION int is_adopted(uint64_t task)
{
	struct chain adopters = {};

	extend_chain(&adopters, cgroup_of(task), WATCH_ADOPT, WATCH_ADOPT);
	return adopters.length;
}

static FUNCTION uint32_t sight_and_count(struct task_struct *task, uint64_t pass)
{
	struct sighting seen;

	sight(task, &seen);
	return count_thread(number(task), &seen, pass);
}

static FUNCTION void write_row(void *seq, uint64_t task, uint32_t step)
{
	struct event row = {};

	fill_row(&row, task, step);
	bpf_seq_write(seq, &row, sizeof(row));
}

INLINE void visit_thread(struct task_struct *task, uint64_t pass, void *seq)
{
	struct watch *node = node_watch();
	uint64_t address = number(task);
	uint32_t step;

	/* Only the adopter's pass, and only its processes: two CPUs that move one process at once would both count it. */
	if (node && node->reader && is_reader(node->reader) && !(task->flags & TASK_IS_EXITING)) {
		uint64_t founder = node->flags & WATCH_FAMILY ? founder_key_of(address, node->reader) : 0;

		if (is_adopted(address) || founder)
			enrol(address, READ64(address, task_struct, real_parent), founder, 0);
	}
	if ((step = sight_and_count(task, pass)))
		write_row(seq, address, step);
}
