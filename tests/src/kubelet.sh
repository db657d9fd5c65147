#!/bin/bash
# A Kubernetes node, in the current directory. The arguments are the cgroups (v1) to join. With
# none, it has a cgroup v2 to itself.
set -eu

if [ $$ != 1 ]; then
    for group in "$@"; do
        echo $$ > "$group/cgroup.procs"
    done
    leave=
    if [ $# = 0 ]; then
        # With cgroup v2, a group that has processes cannot pass its controllers on.
        leaf=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/init
        mkdir "$leaf"
        leave="echo \$\$ > '$leaf/cgroup.procs'"
    fi
    exec unshare --cgroup bash -ec "$leave"'
        exec unshare --mount --pid --uts --ipc --fork --kill-child --mount-proc bash "$@"' - "$0" "$@"
fi

hostname "$NODE_NAME"
umount --recursive /sys
mount -t sysfs sysfs /sys
if [ $# = 0 ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
else
    mount -t tmpfs cgroups /sys/fs/cgroup
    while IFS=: read -r _ hierarchy _; do
        [ -n "$hierarchy" ] || continue
        folder=/sys/fs/cgroup/${hierarchy#name=}
        mkdir "$folder"
        mount -t cgroup -o "${hierarchy/name=/none,name=}" cgroup "$folder"
    done < /proc/self/cgroup
fi

mkdir -p lib log run/lab sysctls
mount --bind lib /var/lib
mount --bind log /var/log
mount --bind /run/lab run/lab
mount --rbind run /run

# The kubelet insists on these, which are the whole machine's. It is shown files instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${setting%=*}
    echo "${setting#*=}" > "sysctls/${name##*/}"
    mount --bind "sysctls/${name##*/}" "/proc/sys/$name"
done
mount --make-rshared /

containerd --config containerd.toml &> containerd.log &
IFS=: read -ra images <<< "$FELIS_LAB_IMAGES"
for image in "${images[@]}"; do
    ctr --namespace k8s.io images import --base-name "$REPOSITORY" "$image"
done
kubelet --config kubelet.json --kubeconfig admin.conf --node-ip "$NODE_IPS" &

# As the first process, this reaps the containers' shims.
wait
