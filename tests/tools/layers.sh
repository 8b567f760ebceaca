#!/bin/bash
# Checks that includes point one way: a folder includes only folders that come before it in ORDER.
set -euo pipefail

ORDER='base config shm protocol protocol/recovery protocol/membership collectives kube client/queue client
    net net/control net/data http journal roster notices telemetry disk trainer world messages live nccl
    membership engine daemon cli exec common webhook controller operator-hooks'

# Reads `grep -Hn` lines, and prints those that break the rule.
check() {
    awk -F'[:"]' -v order="${ORDER//$'\n'/ }" '
        # A folder that ORDER does not list counts as its parent.
        function folder_of(file,    parts) {
            if (file !~ /^operator-hooks\/[^\/]*$/) sub(/^(sidecar|operator-hooks)\//, "", file)
            split(file, parts, "/")
            return (parts[1] "/" parts[2]) in rank ? parts[1] "/" parts[2] : parts[1]
        }
        function top_of(folder) {
            sub(/\/.*/, "", folder)
            return folder
        }
        BEGIN {
            for (i = split(order, folders, " "); i > 0; i--) rank[folders[i]] = i
            only["protocol"] = " base protocol "
            only["client"] = " base shm client "
        }
        index($4, "/") {
            from = folder_of($1)
            to = folder_of($4)
            top = top_of(from)
            if (!(from in rank) || !(to in rank)) why = "a folder is missing from " self
            else if (rank[to] > rank[from]) why = to " is above " from
            else if (top in only && !index(only[top], " " top_of(to) " ")) why = top " knows only" only[top]
            else next
            print $1 ":" $2 ": includes " $4 ", but " why
            failed = 1
        }
        END { exit failed }' self="$0" -
}

for wrong in base:engine protocol:config protocol/recovery:protocol/membership client:kube engine:unlisted; do
    if echo "sidecar/${wrong%:*}/a.c:1:#include \"${wrong#*:}/b.h\"" | check >/dev/null; then
        echo "the check accepts the wrong include $wrong" >&2
        exit 1
    fi
done
grep -rHn --include='*.[ch]' '^#include "' sidecar operator-hooks | check
