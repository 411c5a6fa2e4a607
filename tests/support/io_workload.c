/* Moves known amounts through files and sockets, by each kind of call. `run_modes` lists the modes. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define BLOCK 32768
#define MUST(call) ({ long result_ = (long)(call); if (result_ < 0) { perror(#call); exit(1); } result_; })

static __thread char block[BLOCK] __attribute__((aligned(4096)));

/* One request through a ring of this thread's own. */
static long through_ring(int operation, int fd, const void *data, unsigned size, long offset, int flags)
{
	static __thread struct io_uring_params ring;
	static __thread struct io_uring_sqe *entry;
	static __thread char *queues;
	static __thread int ring_fd;

	if (!queues) {
		ring_fd = MUST(syscall(SYS_io_uring_setup, 1, &ring));
		queues = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring_fd, IORING_OFF_SQ_RING);
		entry = mmap(0, sizeof(*entry), PROT_READ | PROT_WRITE, MAP_SHARED, ring_fd, IORING_OFF_SQES);
		MUST(syscall(SYS_io_uring_register, ring_fd, IORING_REGISTER_BUFFERS, &(struct iovec){block, BLOCK}, 1));
	}
	*entry = (struct io_uring_sqe){.opcode = operation, .flags = flags, .fd = fd, .off = offset, .addr = (long)data, .len = size};
	__atomic_add_fetch((unsigned *)(queues + ring.sq_off.tail), 1, __ATOMIC_RELEASE);
	MUST(syscall(SYS_io_uring_enter, ring_fd, 1, 1, IORING_ENTER_GETEVENTS, 0, 0));
	unsigned *head = (unsigned *)(queues + ring.cq_off.head);
	int result = ((struct io_uring_cqe *)(queues + ring.cq_off.cqes))[*head % ring.cq_entries].res;
	__atomic_add_fetch(head, 1, __ATOMIC_RELEASE);
	errno = -result;
	return result;
}

static long through_aio(int operation, int fd, long size, long offset)
{
	static __thread aio_context_t context;
	struct iocb request = {.aio_lio_opcode = operation, .aio_fildes = fd, .aio_buf = (long)block, .aio_nbytes = size, .aio_offset = offset};
	struct iocb *requests[] = {&request};
	struct io_event event;

	if (!context)
		MUST(syscall(SYS_io_setup, 1, &context));
	MUST(syscall(SYS_io_submit, context, 1, requests));
	MUST(syscall(SYS_io_getevents, context, 1, 1, &event, 0));
	errno = -event.res;
	return event.res;
}

static long through_pipe(int from, int to)
{
	static __thread int ends[2];

	if (!ends[1])
		MUST(pipe(ends));
	long size = MUST(splice(from, 0, ends[1], 0, BLOCK, 0));
	for (long left = size; left;)
		left -= MUST(splice(ends[0], 0, to, 0, left, 0));
	return size;
}

/* A read asks for a whole block, and gets less at the end. A write is of `size`. */
static long transfer(const char *how, int fd, int writes, long size, long offset)
{
	struct iovec halves[] = {{block, size / 2}, {block + size / 2, size - size / 2}};
	int to_worker = strcmp(how, "uring-worker") ? 0 : IOSQE_ASYNC;

	if (!strcmp(how, "plain"))
		return writes ? write(fd, block, size) : read(fd, block, size);
	if (!strcmp(how, "positioned"))
		return writes ? pwrite(fd, block, size, offset) : pread(fd, block, size, offset);
	if (!strcmp(how, "vectored"))
		return writes ? writev(fd, halves, 2) : readv(fd, halves, 2);
	if (!strcmp(how, "message"))
		return writes ? send(fd, block, size, 0) : (recv(fd, block, size, MSG_PEEK), recv(fd, block, size, 0));
	if (!strncmp(how, "aio", 3))
		return through_aio(writes ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD, fd, size, offset);
	if (!strcmp(how, "uring-vectored"))
		return through_ring(writes ? IORING_OP_WRITEV : IORING_OP_READV, fd, halves, 2, offset, 0);
	if (!strcmp(how, "uring-fixed"))
		return through_ring(writes ? IORING_OP_WRITE_FIXED : IORING_OP_READ_FIXED, fd, block, size, offset, 0);
	if (!strcmp(how, "uring-message"))
		return through_ring(writes ? IORING_OP_SEND : IORING_OP_RECV, fd, block, size, 0, 0);
	if (!strncmp(how, "uring", 5))
		return through_ring(writes ? IORING_OP_WRITE : IORING_OP_READ, fd, block, size, offset, to_worker);
	errno = EINVAL;
	return -1;
}

/* Until `from` ends. Either may be a socket, which has no offset. */
static void copy(const char *how, int from, int to)
{
	int from_seeks = lseek(from, 0, SEEK_CUR) >= 0, to_seeks = lseek(to, 0, SEEK_CUR) >= 0;

	for (long offset = 0, size = 1; size; offset += size)
		if (!strcmp(how, "splice"))
			size = through_pipe(from, to);
		else if (!strcmp(how, "sendfile"))
			size = MUST(sendfile(to, from, 0, BLOCK));
		else if (!strcmp(how, "range"))
			size = MUST(copy_file_range(from, 0, to, 0, BLOCK, 0));
		else
			for (long left = size = MUST(transfer(how, from, 0, BLOCK, offset * from_seeks)); left;)
				left -= MUST(transfer(how, to, 1, left, (offset + size - left) * to_seeks));
}

struct link {
	const char *how;
	int sender, receiver;
};

static void connect_over_loopback(struct link *link, const char *kind)
{
	int is_v6 = !!strchr(kind, '6'), type = strncmp(kind, "udp", 3) ? SOCK_STREAM : SOCK_DGRAM, pair[2];
	union { struct sockaddr any; struct sockaddr_in v4; struct sockaddr_in6 v6; } address = {.v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}};
	socklen_t size = sizeof(address);

	if (!strcmp(kind, "unix")) {
		MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
		link->sender = pair[0], link->receiver = pair[1];
		return;
	}
	if (is_v6)
		address.v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
	link->receiver = MUST(socket(address.any.sa_family, type, 0));
	link->sender = MUST(socket(address.any.sa_family, type, 0));
	MUST(bind(link->receiver, &address.any, size));
	MUST(getsockname(link->receiver, &address.any, &size));
	if (type == SOCK_STREAM)
		MUST(listen(link->receiver, 1));
	MUST(connect(link->sender, &address.any, size));
	if (type == SOCK_STREAM)
		link->receiver = MUST(accept(link->receiver, 0, 0));
}

static void *receive_all(void *shared)
{
	struct link *link = shared;

	copy(strcmp(link->how, "splice") ? "plain" : "splice", link->receiver, MUST(open("/dev/null", O_WRONLY)));
	return 0;
}

static void send_file(struct link *link, const char *path)
{
	pthread_t thread;

	pthread_create(&thread, 0, receive_all, link);
	copy(link->how, MUST(open(path, O_RDONLY)), link->sender);
	close(link->sender);
	pthread_join(thread, 0);
}

/* Each message is taken before the next is sent, so that UDP drops none. */
static void send_messages(struct link *link, long count, long size)
{
	while (count--) {
		MUST(transfer(link->how, link->sender, 1, size, 0));
		for (long left = size; left;)
			left -= MUST(transfer(link->how, link->receiver, 0, left, 0));
	}
}

static double now_s(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* 4 KiB at a time from the first 256 KiB of each file in turn. */
static void read_cached(long count, int files, char **paths)
{
	int fds[files];

	for (int i = 0; i < files; i++)
		fds[i] = MUST(open(paths[i], O_RDONLY));
	for (long turn = 0; turn < count; turn++)
		MUST(pread(fds[turn % files], block, 4096, turn % 64 * 4096));
}

static void *run_modes(void *rest)
{
	struct link link;
	pthread_t thread;
	double start_s;

	for (char **argv = rest; *argv;) {
		char *mode = *argv++, **words = argv;

		while (*argv && strcmp(*argv, "then"))
			argv++;
		start_s = now_s();
		if (!strcmp(mode, "copy")) { /* HOW FROM TO */
			int direct = strcmp(words[0], "aio-direct") ? 0 : O_DIRECT;
			int from = MUST(open(words[1], O_RDONLY | direct));

			copy(words[0], from, MUST(open(words[2], O_WRONLY | O_CREAT | O_TRUNC | direct, 0644)));
		} else if (!strcmp(mode, "stream")) { /* HOW tcp|tcp6|unix FILE */
			link.how = words[0];
			connect_over_loopback(&link, words[1]);
			send_file(&link, words[2]);
		} else if (!strcmp(mode, "messages")) { /* HOW tcp|tcp6|udp|udp6|unix COUNT SIZE */
			link.how = words[0];
			connect_over_loopback(&link, words[1]);
			send_messages(&link, atol(words[2]), atol(words[3]));
		} else if (!strcmp(mode, "cached")) { /* COUNT FILE... */
			read_cached(atol(words[0]), argv - words - 1, words + 1);
		} else if (!strcmp(mode, "wait")) { /* says so, and goes on at a line or the end of its input */
			MUST(write(1, "ready\n", 6));
			MUST(read(0, block, 1));
		} else if (!strcmp(mode, "thread")) { /* another one does all that follows */
			pthread_create(&thread, 0, run_modes, argv + 1);
			pthread_join(thread, 0);
			break;
		} else {
			fprintf(stderr, "no such mode: %s\n", mode);
			exit(2);
		}
		if (getenv("TIMED"))
			printf("elapsed_s=%.6f\n", now_s() - start_s);
		argv += !!*argv;
	}
	return 0;
}

int main(int argc, char **argv)
{
	alarm(280);
	run_modes(argv + 1);
}
