# shellcheck shell=sh
# Python may have written bytecode since the package's own files went.
rm -rf /usr/lib/jobacct
# These may hold records that the history's disk could not take, and the lock files of steps that still run.
if ! find /run/jobacct/history /run/jobacct/slurm/left /run/jobacct/live /dev/shm/jobacct-0 -type f 2> /dev/null | grep -q .; then
    rm -rf /run/jobacct /run/jobacct-bpf /dev/shm/jobacct-0
fi
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true
[ ! -d /var/lib/jobacct ] || echo "jobacct: the history stays in /var/lib/jobacct; delete that folder if you no longer want it" >&2
