#!/bin/busybox sh
# Process 1 of a test VM: runs /run-tests.sh, prints its verdict and powers off.

if [ "$1" != switched ]; then
    # The container tests call pivot_root, which the kernel refuses on its initial root.
    /bin/busybox mkdir /root-disk
    /bin/busybox mount -t tmpfs -o mode=755,size=80% tmpfs /root-disk
    for entry in /*; do
        [ "$entry" = /root-disk ] || /bin/busybox cp -a "$entry" /root-disk
    done
    exec /bin/busybox switch_root /root-disk /init switched
fi

/bin/busybox --install -s /bin
export PATH=/bin HOME=/root
mkdir -p /proc /sys /dev /tmp /root
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/shm /dev/pts
mount -t tmpfs tmpfs /dev/shm
mount -t devpts devpts /dev/pts
ip link set lo up

echo "vm: Linux $(uname -r) on $(uname -m)"
sh /run-tests.sh </dev/null
echo "vm: verdict $?"
poweroff -f
