# shellcheck shell=dash
# Process 1 on the guest's own root: adds what the options ask for, then starts the job.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
# shellcheck source=/dev/null
. /run/settings

# Python and the checkout may lie in a private home, and tests run jobs as other users.
eval "chmod o+x $TRAVERSED"

modules=/usr/lib/modules/$RELEASE
mount -t tmpfs -o mode=755 modules "$modules"
ln -s "$KERNEL/lib/modules/$RELEASE"/* "$modules"
if [ -n "$HEADERS" ]; then
    ln -sfn "$HEADERS/linux-headers-$RELEASE" "$modules/build"
    ln -sfn "$HEADERS"/linux-headers-*-common "$modules/source"
fi
if [ -n "$SLURM" ]; then
    # The release takes the place of the host's. Its programs look for their libraries in /opt/slurm.
    plugins=/usr/lib/$(uname -m)-linux-gnu/slurm-wlm
    mkdir -p /opt/slurm "$plugins" /usr/include/slurm
    mount --bind "$SLURM" /opt/slurm
    mount --bind /opt/slurm/plugins "$plugins"
    mount --bind /opt/slurm/include /usr/include/slurm
    ln -sf /opt/slurm/bin/* /usr/bin
    ln -sf /opt/slurm/sbin/* /usr/sbin
fi
if [ -n "$LIBBPF" ]; then
    libraries=/usr/lib/$(uname -m)-linux-gnu
    name=${LIBBPF##*/}
    rm -f "$libraries"/libbpf.so*
    ln -s "$LIBBPF" "$libraries/${name%.*.*}"
fi
[ -z "$DATABASE" ] || ln -s "$DATABASE" /run/empty-database
if [ -n "$SWAP" ]; then
    mkswap /dev/vdb > /dev/null
    swapon /dev/vdb
fi
[ -z "$BMC" ] || /sbin/modprobe -a ipmi_si ipmi_devintf

if [ -n "$SYSTEMD" ]; then
    # The host's enabled units wait for devices and a network that are not here.
    rm -rf /usr/lib/systemd/system-generators /usr/lib/systemd/system/*.wants /etc/systemd/system/*.wants
    mkdir -p /run/systemd/system
    mv /run/job.service /run/systemd/system
    exec /usr/lib/systemd/systemd --unit=job.service --show-status=no
fi
read -r controllers < /sys/fs/cgroup/cgroup.controllers
for controller in $controllers; do echo "+$controller" > /sys/fs/cgroup/cgroup.subtree_control; done
exec /bin/sh /run/job.sh
