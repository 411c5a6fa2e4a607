/* SPDX-License-Identifier: MIT */
/* The part of libbpf's and libc's interfaces that Python calls, for cffi. Every libbpf from 0.3 has all that is called. */

struct bpf_object;
struct bpf_program;
struct bpf_map;
struct ring_buffer;
struct bpf_object_open_opts { size_t sz; const char *object_name; };

void *libbpf_set_print(void *printer);
void *btf__load_vmlinux_btf(void); /* only looked for */
long libbpf_get_error(const void *pointer);
int libbpf_strerror(int error, char *text, size_t size);
struct bpf_object *bpf_object__open_mem(const void *data, size_t size, const struct bpf_object_open_opts *options);
int bpf_object__load(struct bpf_object *object);
void bpf_object__close(struct bpf_object *object);
struct bpf_program *bpf_object__find_program_by_name(const struct bpf_object *object, const char *name);
struct bpf_map *bpf_object__find_map_by_name(const struct bpf_object *object, const char *name);
int bpf_program__set_autoload(struct bpf_program *program, bool autoload);
int bpf_program__set_attach_target(struct bpf_program *program, int target_fd, const char *function);
int bpf_program__fd(const struct bpf_program *program);
int bpf_map__fd(const struct bpf_map *map);
int bpf_map__reuse_fd(struct bpf_map *map, int fd);
int bpf_map__set_inner_map_fd(struct bpf_map *map, int fd);
int bpf_map__set_max_entries(struct bpf_map *map, uint32_t entries);

int bpf_map_lookup_elem(int fd, const void *key, void *value);
int bpf_map_update_elem(int fd, const void *key, const void *value, uint64_t flags);
int bpf_map_delete_elem(int fd, const void *key);
int bpf_map_get_next_key(int fd, const void *key, void *next);
int bpf_raw_tracepoint_open(const char *name, int program_fd);
int bpf_link_create(int program_fd, int target_fd, int attach_type, void *options);
int bpf_iter_create(int link_fd);
int bpf_obj_get_info_by_fd(int fd, void *info, uint32_t *size);
int bpf_map_get_fd_by_id(uint32_t id);
int bpf_prog_get_fd_by_id(uint32_t id);
int bpf_link_get_fd_by_id(uint32_t id);

struct ring_buffer *ring_buffer__new(int fd, int (*on_record)(void *, void *, size_t), void *context, void *options);
int ring_buffer__consume(struct ring_buffer *ring);
void ring_buffer__free(struct ring_buffer *ring);

void *mmap(void *address, size_t size, int protection, int flags, int fd, long offset);
long syscall(long number, ...);
int unshare(int flags);
int mount(const char *source, const char *target, const char *type, unsigned long flags, const void *data);
int memfd_create(const char *name, unsigned int flags);
int sched_getcpu(void);
int munmap(void *address, size_t size);
int madvise(void *address, size_t size, int advice);

/* The starts of the kernel's union bpf_attr, for commands.py. */
struct map_create { uint32_t type, key_size, value_size, entries, flags, inner_map, numa_node; char name[16]; };
struct prog_load {
	uint32_t type, length;
	uint64_t code, license;
	uint32_t log_level, log_size;
	uint64_t log;
	uint32_t kernel_version, flags;
	char name[16];
	uint32_t interface, attach_type;
};
struct prog_run { uint32_t fd, unused[9], context_size, unused_size; uint64_t context; };

/* The starts of bpf_prog_info and bpf_map_info. */
struct prog_info { uint32_t unused[13], maps; uint64_t map_ids; };
struct map_info { uint32_t unused[6]; char name[16]; };
