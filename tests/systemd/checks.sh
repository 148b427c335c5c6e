#!/bin/sh
# Checks deploy/npu-trace-monitor.service under a real systemd. It runs only in the VM of `cargo xtask vm systemd`.
set -eu
unit=npu-trace-monitor
trap '[ $? = 0 ] || journalctl --no-pager --lines 40 --unit $unit' EXIT

check() { echo "check: $*"; }
fail() { echo "failed: $*"; exit 1; }
property() { systemctl show --value --property "$2" "$1"; }
has_property() { [ "$(property "$1" "$2")" = "$3" ]; }
expect_property() { has_property "$@" || fail "$2 of $1 is $(property "$1" "$2"), and not $3"; }
has_metric() { wget -q -O - "http://127.0.0.1:$1/metrics" | grep -q "$2"; }
has_logged() { journalctl --unit $unit --output cat | grep -q "$1"; }
has_dump() { grep -q rank /var/lib/npu-trace/npu-trace-dump-node-*-"$1".json; }

wait_until() {
    deadline=$(($(date +%s) + 200))
    until "$@" 2>/dev/null; do
        [ "$(date +%s)" -lt $deadline ] || fail "timed out waiting until $*"
        sleep 1
    done
}

# A job of two ranks, of a user who is not root. Its unit stays after its end, with the exit status.
start_job() {
    name=$1
    shift
    systemd-run --quiet --unit "$name" --uid 65534 --remain-after-exit --setenv STAND_IN_TRUTH="/tmp/$name.jsonl" \
        /stand-in/bin/trainer --ranks 2 --step-ms 500 --kernels 10 "$@"
}

count_profiling() { grep '"event": *"profiling"' /tmp/job-1.jsonl | grep -c "\"on\": *$1"; }
is_profiling() { [ "$(count_profiling true)" -gt "$(count_profiling false)" ]; }
is_not_profiling() { [ "$(count_profiling true)" = "$(count_profiling false)" ]; }

systemctl --version | head -n 1

check "the unit is valid, starts at boot, and waits for a job"
warnings=$(systemd-analyze verify --man=no $unit.service 2>&1) || fail "$warnings"
[ -z "$warnings" ] || fail "$warnings"
wait_until npu-trace monitor --status
expect_property $unit ActiveState active
[ "$(cat "/proc/$(property $unit MainPID)/oom_score_adj")" = 900 ] || fail "the kernel would not end it first"

check "it finds a job that starts later, serves its metrics and writes to the journal"
start_job job-1
npu-trace monitor --update --report-interval-s 3
wait_until has_metric 9410 '^npu_trace_activity_total.*host="node".*rank="1".*kind="Kernel"'
wait_until has_logged 'rank 1: .* steps'

check "a dump goes into its state folder"
npu-trace monitor --dump
wait_until has_dump demand
expect_property $unit NRestarts 0

check "stopping it is a success, and turns profiling off in the job"
is_profiling || fail "the job was not profiled"
systemctl stop $unit
expect_property $unit Result success
wait_until is_not_profiling

check "its options can be changed, as its comment says"
printf '[Service]\nEnvironment="OPTIONS=--prometheus 9411 --report-interval-s 3 --on-hang 10s"\n' | systemctl edit --stdin $unit
systemctl start $unit
wait_until has_metric 9411 '^npu_trace_activity_total.*rank="1".*kind="Kernel"'

check "it is started again when it is killed, and records the device again"
systemctl kill --signal KILL $unit
wait_until has_property $unit NRestarts 1
wait_until has_metric 9411 '^npu_trace_activity_total.*rank="1".*kind="Kernel"'

check "the job has come to no harm"
systemctl kill --kill-whom main --signal USR1 job-1
wait_until has_property job-1 SubState exited
expect_property job-1 ExecMainStatus 0

check "it outlives that job, and names the rank that hangs in the next"
start_job job-2 --hang-rank 1 --hang-at-step 30
wait_until has_dump hang
wait_until has_logged 'hung. Rank 1 sleeps'
expect_property $unit NRestarts 1

check "it is not started again after npu-trace has stopped it"
npu-trace monitor --stop
wait_until has_property $unit SubState dead
expect_property $unit Result success

check "it is not started again and again with an option that is wrong"
printf '[Service]\nEnvironment=OPTIONS=--wrong\n' | systemctl edit --stdin $unit
systemctl start $unit
wait_until has_property $unit ExecMainStatus 2
expect_property $unit SubState failed
