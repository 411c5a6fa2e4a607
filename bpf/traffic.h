/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Bytes by file system, bytes through sockets, and the calls that a thread's own rchar and wchar leave out.
 *
 * Nothing is added up on the path of a read or a write. A thread keeps a run for each direction: the file system that
 * it turned to last, and what its counter was then. The hook only notices a turn to another, and bills the run that ends.
 */

#define FILE_KIND 0170000 /* S_IFMT */
#define REGULAR_FILE 0100000
#define SOCKET_FILE 0140000
#define PIPE_FILE 0010000
#define FILE_IS_BACKING (1 << 29) /* FMODE_NOACCOUNT: what overlayfs or FUSE opened below the file that was asked for */
#define AIO_IS_WRITE (1 << 18 | 1 << 6) /* IOCB_WRITE, which is bit 6 in RHEL 8. Elsewhere that bit marks an atomic write */
#define TAKES_NO_DATA 0x2002      /* MSG_PEEK and MSG_ERRQUEUE */
#define MIXER 0x9e3779b97f4a7c15
#define MARK_BITS 12
#define MOST_SETTLED 256 /* threads of a process that moves */

enum { PROTOCOL_TCP = 6, PROTOCOL_UDP = 17, PROTOCOL_MPTCP = 262 };

HASH_MAP(filesystems, struct filesystem_key, struct filesystem, 32768)
MAP(aio_owners, 9 /* LRU_HASH */, uint64_t, uint64_t, 8192, 0) /* a process's id, by the address of its kioctx */

/* For each direction, a digest of the last thread that used the line and of its run. A thread has only one line. */
static struct { uint64_t mark[8]; } lines[1 << MARK_BITS];

INLINE uint64_t *marks_of(uint64_t task)
{
	return lines[task * MIXER >> (64 - MARK_BITS)].mark;
}

INLINE void forget_marks(uint64_t task)
{
	uint64_t *marks = marks_of(task);

	marks[READING] = marks[WRITING] = 0;
}

INLINE uint64_t chars_of(uint64_t task, int direction)
{
	return read_u64(task + OFFSET(task_struct, ioac.rchar) + 8 * direction); /* wchar is next */
}

INLINE uint32_t kind_of(uint64_t file)
{
	return READ32(READ64(file, file, f_inode), inode, i_mode) & FILE_KIND;
}

/* The device is 0 for a pipe, a socket or a device file. */
INLINE void locate(struct run *run, uint64_t file)
{
	uint64_t super = READ64(READ64(file, file, f_inode), inode, i_sb);

	run->type = READ64(super, super_block, s_type);
	FRESH(run->device) = kind_of(file) == REGULAR_FILE ? READ32(super, super_block, s_dev) : 0;
}

BY_POINTER int add_filesystem(uint32_t handle, struct run *run, uint64_t task)
{
	struct watch *watch = watch_of(handle);
	struct filesystem_key key = {handle};
	struct filesystem entry = {};

	if (!watch || !run || watch->filesystems >= MOST_FILESYSTEMS)
		return 0;
	key.device = run->device;
	entry.pid = pid_in_namespace(leader_of(task), watch->pid_ns);
	bpf_probe_read_kernel_str(entry.type, sizeof(entry.type), (void *)read_u64(run->type)); /* a type starts with its name */
	if (!INSERT(filesystems, &key, &entry))
		ADD(watch->filesystems, 1);
	return 0;
}

INLINE struct filesystem *filesystem_of(uint32_t handle, struct run *run, uint64_t task)
{
	struct filesystem_key key = {handle, run->device};
	struct filesystem *entry = LOOKUP(filesystems, &key);

	if (entry)
		return entry;
	add_filesystem(handle, run, task);
	return LOOKUP(filesystems, &key);
}

BY_ADDRESS(bill)(uint32_t handle, struct run *run, uint64_t task, int direction, uint64_t bytes)
{
	struct watch *watch = watch_of(handle);
	struct filesystem *entry;

	if (!watch || !run || !run->device || !(watch->flags & WATCH_FILESYSTEMS))
		return 0;
	entry = filesystem_of(handle, run, task);
	if (entry)
		ADD(entry->ended[direction & 1], bytes);
	else
		ADD(watch->elsewhere[direction & 1], bytes);
	return 0;
}

/* The run starts afresh before its bytes are billed, so that a pass of the iterator cannot count them twice. */
BY_POINTER int end_run(struct run *run, struct process *process, uint64_t task, int direction)
{
	uint64_t chars = chars_of(task, direction & 1);
	int64_t bytes;

	if (!run || !process)
		return 0;
	bytes = chars - run->start;
	FRESH(run->start) = chars;
	if (bytes > 0 && run->device)
		EACH_HANDLE(i, &process->chain)
			bill(process->chain.handle[i], run, task, direction, bytes);
	return 0;
}

FUNCTION int credit_sockets(uint32_t handle, uint64_t received, uint64_t sent)
{
	struct watch *watch = watch_of(handle);

	if (watch) {
		ADD_ANY(watch->socket_bytes[READING], received);
		ADD_ANY(watch->socket_bytes[WRITING], sent);
	}
	return 0;
}

/* Hand what a thread has gathered to its watches, as it exits or moves. */
BY_POINTER int settle(struct thread *thread, struct process *process, uint64_t task)
{
	uint64_t received, sent;

	if (!thread || !process)
		return 0;
	if (thread->run[READING].device)
		end_run(&thread->run[READING], process, task, READING);
	if (thread->run[WRITING].device)
		end_run(&thread->run[WRITING], process, task, WRITING);
	received = thread->socket_bytes[READING];
	sent = thread->socket_bytes[WRITING];
	if (!(received | sent))
		return 0;
	ADD(thread->socket_bytes[READING], -received);
	ADD(thread->socket_bytes[WRITING], -sent);
	EACH_HANDLE(i, &process->chain)
		credit_sockets(process->chain.handle[i], received, sent);
	return 0;
}

FUNCTION int settle_thread(uint64_t task)
{
	return settle(POOLED_LOOKUP(threads, &task), process_of(task), task);
}

/* Before it moves. The kernel holds its list of threads still meanwhile. */
INLINE void settle_process(uint64_t task)
{
	uint64_t head = READ64(task, task_struct, signal) + OFFSET(signal_struct, thread_head), link = head;

	LOOP for (int count = 0; count < MOST_SETTLED && (link = read_u64(link)) != head; count++)
		settle_thread(link - OFFSET(task_struct, thread_node));
}

FUNCTION int turn_to(uint64_t file, uint64_t task, int direction)
{
	struct thread *thread = POOLED_LOOKUP(threads, &task);
	struct run *run;
	uint64_t id;

	if (!thread)
		return 0;
	id = thread->process;
	run = direction ? &thread->run[WRITING] : &thread->run[READING];
	end_run(run, POOLED_LOOKUP(processes, &id), task, direction);
	locate(run, file);
	return 0;
}

/* Before every read and write of the node. */
INLINE void file_is_used(struct file *file, int direction)
{
	uint64_t task = bpf_get_current_task(), *marks = marks_of(task);
	struct inode *inode = file->f_inode;
	uint64_t mark = ((uint64_t)inode->i_sb->s_dev << 16 | (inode->i_mode & FILE_KIND)) * MIXER ^ task;

	if (marks[direction] == mark || file->f_mode & FILE_IS_BACKING)
		return;
	FRESH(marks[direction]) = mark; /* first, since enrolling the thread clears it */
	turn_to(number(file), task, direction);
}

BY_ADDRESS(show_run)(uint32_t handle, struct run *run, uint64_t task, int direction, uint64_t pass)
{
	int64_t bytes = chars_of(task, direction & 1);
	struct filesystem *entry;
	struct run copy;

	if (!run)
		return 0;
	/* In this order, a thread that turns meanwhile seems to have gathered nothing. */
	copy.device = FRESH(run->device);
	copy.type = FRESH(run->type);
	bytes -= FRESH(run->start);
	if (!copy.device || bytes <= 0 || !(entry = filesystem_of(handle, &copy, task)))
		return 0;
	if (entry->pass_id != pass) {
		entry->living[READING] = entry->living[WRITING] = 0;
		entry->pass_id = pass;
	}
	entry->living[direction & 1] += bytes;
	return 0;
}

/* For the iterator: what a living thread has gathered. */
INLINE void show_traffic(struct watch *watch, struct thread *thread, uint64_t task, uint64_t pass)
{
	watch->living.socket_bytes[READING] += thread->socket_bytes[READING];
	watch->living.socket_bytes[WRITING] += thread->socket_bytes[WRITING];
	watch->living.pass_id = pass;
	if (watch->flags & WATCH_FILESYSTEMS)
		LOOP for (int direction = READING; direction <= WRITING; direction++)
			if (thread->run[direction].device)
				show_run(watch->handle, &thread->run[direction], task, direction, pass);
}

FUNCTION int credit_chars(uint32_t handle, int direction, uint64_t bytes)
{
	struct watch *watch = watch_of(handle);

	if (watch && direction)
		ADD(watch->ended.wchar, bytes);
	else if (watch)
		ADD(watch->ended.rchar, bytes);
	return 0;
}

BY_POINTER int add_chars(struct process *process, int direction, uint64_t bytes)
{
	if (!process)
		return 0;
	if (direction)
		ADD(process->wchar, bytes);
	else
		ADD(process->rchar, bytes);
	EACH_HANDLE(i, &process->chain)
		credit_chars(process->chain.handle[i], direction, bytes);
	return 0;
}

/* Bytes that no thread's counters hold. It may run in an interrupt, for a process that is not the current one. */
FUNCTION int count_call(uint64_t id, uint64_t file, int direction, int64_t bytes)
{
	struct process *process = bytes > 0 ? POOLED_LOOKUP(processes, &id) : 0;
	struct run run = {};

	if (!process)
		return 0;
	locate(&run, file);
	add_chars(process, direction, bytes);
	EACH_HANDLE(i, &process->chain)
		bill(process->chain.handle[i], &run, bpf_get_current_task(), direction, bytes);
	return 0;
}

/* Overlayfs makes the call again on its layers, and the kernel counts both. */
INLINE void range_is_copied(uint64_t from, int64_t bytes)
{
	uint64_t task = bpf_get_current_task();
	struct thread *thread = bytes > 0 && READ32(from, file, f_mode) & FILE_IS_BACKING ? POOLED_LOOKUP(threads, &task) : 0;
	struct process *process = thread ? process_of(task) : 0;

	if (!process)
		return;
	thread->run[READING].start += bytes;
	thread->run[WRITING].start += bytes;
	add_chars(process, READING, -bytes);
	add_chars(process, WRITING, -bytes);
}

/* The kernel's own sockets carry network file systems, at times in the thread that asked for the file. */
FUNCTION int count_socket(uint64_t sock, int direction, int bytes)
{
	uint64_t task = bpf_get_current_task();
	struct thread *thread = bytes > 0 ? POOLED_LOOKUP(threads, &task) : 0;

	if (thread && !READ_BITS(sock, sock, sk_kern_sock))
		thread->socket_bytes[direction & 1] += bytes;
	return 0;
}

INLINE void socket_is_used(struct sock *sock, int direction, int bytes, uint32_t flags)
{
	enum { INET = 2, INET6 = 10, RAW = 3 };
	uint32_t family = sock->__sk_common.skc_family, protocol = SOCK_NUMBER(number(sock), sk_protocol, sock->sk_protocol);

	if ((family != INET && family != INET6) || SOCK_NUMBER(number(sock), sk_type, sock->sk_type) == RAW || flags & TAKES_NO_DATA)
		return;
	if (protocol == PROTOCOL_TCP || protocol == PROTOCOL_UDP || protocol == PROTOCOL_MPTCP)
		count_socket(number(sock), direction, bytes);
}

/* The pipe at one end serves as the other's buffer. Only TCP hands its data over without a recvmsg. */
INLINE void bytes_are_spliced(uint64_t from, uint64_t to, int64_t bytes)
{
	uint64_t id = process_id_of(bpf_get_current_task());

	if (kind_of(from) == PIPE_FILE)
		count_call(id, to, WRITING, bytes);
	if (kind_of(to) == PIPE_FILE)
		count_call(id, from, READING, bytes);
	if (kind_of(from) == SOCKET_FILE) {
		uint64_t sock = READ64(READ64(from, file, private_data), socket, sk);

		if (SOCK_NUMBER(sock, sk_protocol, (uint16_t)READ32(sock, sock, sk_protocol)) == PROTOCOL_TCP)
			count_socket(sock, READING, bytes);
	}
}

/* Every submission passes here. A completion knows only its context. */
INLINE void aio_context_is_found(uint64_t context)
{
	uint64_t id = process_id_of(bpf_get_current_task()), *known = LOOKUP(aio_owners, &context);

	if (known ? *known != id : context && POOLED_LOOKUP(processes, &id))
		bpf_map_update_elem(&aio_owners, &context, &id, 0);
}

INLINE void aio_completes(uint64_t request, int64_t bytes)
{
	uint64_t context = READ64(request, aio_kiocb, ki_ctx), *id = LOOKUP(aio_owners, &context);
	int direction = !!(READ32(request, aio_kiocb, rw.ki_flags) & AIO_IS_WRITE);

	if (id)
		count_call(*id, READ64(request, aio_kiocb, rw.ki_filp), direction, bytes);
}

FUNCTION int note_ring(uint32_t handle)
{
	struct watch *watch = watch_of(handle);

	if (watch)
		watch->has_uring = 1;
	return 0;
}

INLINE void ring_is_made(void)
{
	struct process *process = process_of(bpf_get_current_task());

	if (process)
		EACH_HANDLE(i, &process->chain)
			note_ring(process->chain.handle[i]);
}

/* Sends and receives are left to the sockets' hooks, and splices to theirs. */
INLINE void ring_completes(uint64_t request)
{
	/* By IORING_OP: the vectored, the fixed, the plain, the multishot and the fixed vectored ones. */
	const uint64_t reads = 1 << 1 | 1 << 4 | 1 << 22 | 1ull << 49 | 1ull << 60;
	const uint64_t writes = 1 << 2 | 1 << 5 | 1 << 23 | 1ull << 61;
	uint64_t operation, task;

	if (!HAS_FIELD(io_kiocb, cqe.res) || !request) /* before 5.19 the argument is not a request */
		return;
	operation = (uint8_t)READ32(request, io_kiocb, opcode);
	if (operation > 63 || !((reads | writes) >> operation & 1))
		return;
	task = HAS_FIELD(io_kiocb, task) ? READ64(request, io_kiocb, task) : READ64(READ64(request, io_kiocb, tctx), io_uring_task, task);
	count_call(process_id_of(task), READ64(request, io_kiocb, file), writes >> operation & 1, (int)READ32(request, io_kiocb, cqe.res));
}
