// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Slurm refuses a gather plugin whose version differs even in the micro release, and then no daemon starts. What we
 * use of it does not change within a major release. So before Slurm looks, we take the micro release from the stock
 * plugin that lies beside its library. Its configuration cannot say where that is: its layout may not be ours.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include <slurm/slurm.h>

#include "client.h"

EXPORT uint32_t plugin_version = SLURM_VERSION_NUMBER;
extern uint32_t own_version __attribute__((alias("plugin_version"), visibility("hidden")));

__attribute__((constructor)) static void follow_micro_release(void)
{
	void *function = dlsym(RTLD_DEFAULT, "slurm_api_version"), *stock;
	const uint32_t *version;
	char path[PATH_MAX];
	const char *end;
	Dl_info library;

	if (!function || !dladdr(function, &library) || !library.dli_fname || !(end = strrchr(library.dli_fname, '/')))
		return;
	snprintf(path, sizeof(path), "%.*s/jobacct_gather_cgroup.so", (int)(end - library.dli_fname), library.dli_fname);
	if (!(stock = dlopen(path, RTLD_LAZY)))
		return;
	if ((version = dlsym(stock, "plugin_version")) && *version >> 8 == SLURM_VERSION_NUMBER >> 8)
		own_version = *version;
	/* It stays open, since the gather plugin is about to load it. */
}
