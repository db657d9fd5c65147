#!/bin/bash
# A Kubernetes node, in the current directory. The arguments are the cgroups to join.
set -eu

if [ -z "${NODE_CGROUPS:-}" ]; then
    for group in "$@"; do
        echo $$ > "$group/cgroup.procs"
    done
    NODE_CGROUPS=$(stat --file-system --format %T /sys/fs/cgroup) exec unshare --cgroup bash "$0" "$@"
elif [ $$ != 1 ]; then
    if [ "$NODE_CGROUPS" = cgroup2fs ]; then
        echo $$ > "$1/init/cgroup.procs"
    fi
    exec unshare --mount --pid --uts --ipc --fork --kill-child --mount-proc bash "$0"
fi

hostname "$NODE_NAME"
umount --recursive /sys
mount -t sysfs sysfs /sys
if [ "$NODE_CGROUPS" = cgroup2fs ]; then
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
