# Runs in a VM whose clock advances by one nanosecond with each instruction, so that CPU time counts instructions.
# The job prints its steps. The lines `begin` and `end` mark each phase, with the CPU time of npu-trace so far.

CANN=/stand-in/Ascend/cann/lib64:/stand-in/Ascend/driver/lib64
LD_LIBRARY_PATH=$CANN LD_PRELOAD=/lib/libmspti_floor.so /stand-in/bin/trainer --usage --step-ms 156 --kernels "$KERNELS" &
job=$!

# Arguments: `begin` or `end`, the phase, and npu-trace's pid if it runs.
mark() {
    echo "$1 $2 $(cat /proc/"$3"/task/*/schedstat 2>/dev/null | awk '{ sum += $1 } END { printf "%.0f", sum }')"
}

measure() {
    sleep 0.5
    mark begin "$@"
    sleep 2
    mark end "$@"
}

sleep 1
measure untraced

kill -USR2 $job
measure floor
kill -USR2 $job
sleep 1

for level in 0 1; do
    npu-trace attach --verbose --pid $job --level $level --duration 6s --overhead-budget 100% \
        --output /tmp/$level.pftrace >/tmp/$level.log 2>&1 &
    tracer=$!
    until grep -q '] armed' /tmp/$level.log || [ ! -d /proc/$tracer ]; do sleep 0.2; done
    sleep 2
    measure level-$level $tracer
    wait $tracer
    grep -q 'file finished' /tmp/$level.log || { cat /tmp/$level.log; exit 1; }
done

kill -USR1 $job
wait $job
