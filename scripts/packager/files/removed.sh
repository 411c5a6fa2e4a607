# shellcheck shell=sh
# Python may have written bytecode since the package's own files went.
rm -rf /usr/lib/jobacct /run/jobacct /run/jobacct-bpf /dev/shm/jobacct-0
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true
[ ! -d /var/lib/jobacct ] || echo "jobacct: the history stays in /var/lib/jobacct; delete that folder if you no longer want it" >&2
