# Makes a cgroup called $1 in every hierarchy, and prints their folders and an empty line. When standard input closes, it removes
# them with all their children. So they are removed even if the test is killed.
trap '' HUP INT TERM PIPE
groups=$(
    while IFS=: read -r _ controllers own; do
        if [ -n "$controllers" ]; then
            # Below our own cgroup, its limits still hold.
            mount=$(findmnt --first-only --noheadings --output TARGET --types cgroup --options "$controllers")
        else
            # In version 2, our own cgroup has processes, so it cannot hand its controllers to a child.
            mount=$(findmnt --first-only --noheadings --output TARGET --types cgroup2) own=
        fi
        [ -z "$mount" ] || echo "$mount${own%/}/$1"
    done </proc/self/cgroup
)
for group in $groups; do
    mkdir "$group"
    # In version 1, a new cpuset is empty and takes no process.
    for file in cpuset.cpus cpuset.mems; do
        [ ! -e "$group/tasks" ] || [ ! -e "$group/$file" ] || cat "$group/../$file" >"$group/$file"
    done
done
printf '%s\n\n' "$groups"

read -r _
for group in $groups; do
    # Its processes take a moment to end.
    for _ in $(seq 300); do
        find "$group" -depth -type d -exec rmdir {} + 2>/dev/null
        [ -d "$group" ] || break
        sleep 0.1
    done
done
