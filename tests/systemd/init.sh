#!/bin/sh
# Process 1 of the VM: enables the monitor's unit and the checks, and becomes systemd.
set -e
export PATH=/usr/bin:/usr/sbin
echo ID=debian >/etc/os-release
echo node >/etc/hostname
# Without this file, systemd would take this for a first boot, and ask questions on the console.
: >/etc/machine-id
systemctl --root / enable npu-trace-monitor checks
systemctl --root / mask getty.target
exec /usr/lib/systemd/systemd --unit multi-user.target
