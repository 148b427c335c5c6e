# Runs containerd and the kubelet on a test host. It changes nothing outside that host's namespaces and cgroups.
#
# $1 is the folder of the kubelet, $2 the unpacked packages of containerd, and $3 the host's number. The other arguments are
# archives of images. This must be the first process of a cgroup namespace.
set -e
here=$(dirname "$0") programs=$1 packages=$2 number=$3
shift 3
PATH="$programs:$PATH"

# Whatever is written to these folders stays in memory.
for folder in /usr /var/lib /var/log; do
    mkdir -p "/run/layers$folder/upper" "/run/layers$folder/work"
    lower=$folder
    [ $folder != /usr ] || lower="$packages/usr:/usr"
    mount -t overlay node -o "lowerdir=$lower,upperdir=/run/layers$folder/upper,workdir=/run/layers$folder/work" $folder
done

# The kubelet sets these for the whole machine, unless it finds that they have its values.
for folder in kernel vm fs; do mount --bind -o ro /proc/sys/$folder /proc/sys/$folder; done
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    copy=$(mktemp -p /run/layers)
    echo "${setting#*=}" >"$copy"
    mount --bind "$copy" "/proc/sys/${setting%=*}"
done

# New mounts of the hierarchies show only the cgroups of this namespace.
hierarchies=$(findmnt --raw --noheadings --types cgroup,cgroup2 --submounts --output FSTYPE,TARGET,FS-OPTIONS | grep ' /sys/fs/cgroup')
umount --lazy /sys
mount -t sysfs node /sys
if echo "$hierarchies" | grep -q '^cgroup '; then mount -t tmpfs node /sys/fs/cgroup; fi
echo "$hierarchies" | while read -r type target options; do
    mkdir -p "$target"
    mount -t "$type" -o "$(echo "$options" | sed 's/,release_agent=[^,]*//')" node "$target"
done
if [ -e /sys/fs/cgroup/cgroup.procs ]; then
    # In version 2, a cgroup that hands controllers to its children must itself be empty.
    mkdir /sys/fs/cgroup/daemons
    echo $$ >/sys/fs/cgroup/daemons/cgroup.procs
fi
mount --make-rshared /

# The pods of node N have the addresses 10.88.N.*.
mkdir /run/networks
sed "s/NUMBER/$number/" "$here/pods.conflist" >/run/networks/pods.conflist
awk -F '[. ]' -v own="$number" '/ node/ && $4 != own { print "route add 10.88." $4 ".0/24 via 10.77.0." $4 }' /etc/hosts | ip -batch -
: >/run/resolv.conf

containerd --config "$here/containerd.toml" &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
for archive; do ctr --namespace k8s.io images import "$archive"; done
exec kubelet --config "$here/kubelet.yaml" --kubeconfig "$KUBECONFIG" --root-dir /run/kubelet --cert-dir /run/kubelet/keys \
    --node-ip "10.77.0.$number"
