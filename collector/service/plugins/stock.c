// SPDX-License-Identifier: MIT OR GPL-2.0-only
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#include "stock.h"

/* Exported by libslurmfull, but in no installed header. */
extern slurm_conf_t slurm_conf;
void *plugin_load_and_link(const char *type, int count, const char *names[], void *functions[]);
void plugin_unload(void *plugin);
bool acct_gather_profile_g_is_active(uint32_t kind);

struct stock stock;
static void *plugin;

bool load_stock(void)
{
	const char *names[] = {"jobacct_gather_p_poll_data", "jobacct_gather_p_endpoll", "jobacct_gather_p_add_task"};
	void *functions[3];

	if (!(plugin = plugin_load_and_link("jobacct_gather/cgroup", 3, names, functions)))
		return false;
	stock = (struct stock){functions[0], functions[1], functions[2], dlsym(plugin, "jobacct_gather_p_stat_job")};
	return true;
}

void unload_stock(void)
{
	if (plugin)
		plugin_unload(plugin);
	plugin = NULL;
}

void poll_stock(const struct poll *poll)
{
	stock.poll_data(poll->list, poll->container, poll->profile);
}

static bool is_set(const char *type)
{
	return type && *type && !strcasestr(type, "none");
}

bool energy_is_ours(void)
{
	const char *type = slurm_conf.acct_gather_energy_type;

	return type && (!strcmp(type, "acct_gather_energy/jobacct") || !strcmp(type, "jobacct"));
}

enum level live_level(void)
{
	return slurm_conf.job_acct_oom_kill ? STOCK_LEVEL : OUR_LEVEL;
}

void tell_of_fallback(bool answered)
{
	static bool told;

	if (!told)
		slurm_info("jobacct: this step gets jobacct_gather/cgroup's figures where they are larger, since %s",
			   answered || !last_failure ? "the service's are lower bounds" : last_failure);
	told = true;
}

bool needs_stock_poll(void)
{
	return slurm_conf.job_acct_oom_kill || acct_gather_profile_g_is_active(ACCT_GATHER_PROFILE_TASK) ||
	       is_set(slurm_conf.acct_gather_filesystem_type) || is_set(slurm_conf.acct_gather_interconnect_type) ||
	       (is_set(slurm_conf.acct_gather_energy_type) && !energy_is_ours());
}

bool accounts_gpus(void)
{
	const char *params = slurm_conf.job_acct_gather_params;

	return !(params && strcasestr(params, "DisableGPUAcct"));
}

long max_age_ms(const struct poll *poll)
{
	return poll->profile && !in_foreground() ? 30000 : 0;
}
