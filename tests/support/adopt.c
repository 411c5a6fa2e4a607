/* Has a node's extern step adopt this process, as pam_slurm_adopt does. Usage: adopt SPOOL_FOLDER NODE JOB COMMAND... */
#include <slurm/slurm.h>
#include <stdlib.h>
#include <unistd.h>

/* Exported by libslurmfull, but in no installed header. */
int stepd_connect(const char *folder, const char *node, slurm_step_id_t *step, uint16_t *protocol);
int stepd_add_extern_pid(int fd, uint16_t protocol, pid_t pid);

int main(int argc, char **argv)
{
	slurm_step_id_t step = {.job_id = atoi(argv[3]), .step_id = SLURM_EXTERN_CONT, .step_het_comp = NO_VAL};
	uint16_t protocol;
	int fd;

	slurm_init(NULL);
	if (argc < 5 || (fd = stepd_connect(argv[1], argv[2], &step, &protocol)) < 0 ||
	    stepd_add_extern_pid(fd, protocol, getpid()))
		return 1;
	close(fd);
	return execvp(argv[4], argv + 4);
}
