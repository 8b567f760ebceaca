#!/bin/bash
# Checks that includes point one way: a part includes only parts that come before it in ORDER.
set -euo pipefail

ORDER='base config shm protocol collectives kube client net journal roster notices daemon cli common webhook controller operator-hooks'

# Reads `grep -Hn` lines, and prints those that break the rule.
check() {
    awk -F'[:"]' -v order="$ORDER" '
        BEGIN {
            for (i = split(order, parts, " "); i > 0; i--) rank[parts[i]] = i
            only["protocol"] = " base "
            only["client"] = " base shm "
        }
        split($4, header, "/") > 1 {
            split($1, path, "/")
            from = path[2] ~ /[.]/ ? path[1] : path[2]
            to = header[1]
            if (from == to) next
            if (!(from in rank) || !(to in rank)) why = "a part is missing from tests/tools/layers.sh"
            else if (rank[to] > rank[from]) why = to " is above " from
            else if (from in only && !index(only[from], " " to " ")) why = from " knows only" only[from]
            else next
            print $1 ":" $2 ": includes " $4 ", but " why
            failed = 1
        }
        END { exit failed }'
}

for wrong in base:daemon protocol:config client:kube daemon:unlisted; do
    if echo "sidecar/${wrong%:*}/a.c:1:#include \"${wrong#*:}/b.h\"" | check >/dev/null; then
        echo "the check accepts the wrong include $wrong" >&2
        exit 1
    fi
done
grep -rHn --include='*.[ch]' '^#include "' sidecar operator-hooks | check
