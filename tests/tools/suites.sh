#!/usr/bin/env bash
# Usage: suites.sh LOG "GOAL..." "GOAL..."
# Makes the first goals at the lowest priority, into LOG, while it makes the second. It runs all of
# them, and fails if any did.
set -uo pipefail
log=$1

make_each() {
    local status=0 goal start outcome
    for goal in $1; do
        echo "== make $goal"
        start=$SECONDS outcome=passed
        nice -n "$2" "$MAKE" --no-print-directory --keep-going "$goal" || outcome=FAILED status=1
        echo "== make $goal $outcome in $((SECONDS - start)) s"
    done
    return $status
}

make_each "$2" 19 >"$log" 2>&1 &
computing=$!
trap 'wait; exit 130' INT
make_each "$3" 0
status=$?
# A long log of suites that passed would push the failure out of sight.
if wait $computing; then
    if [ $status = 0 ]; then cat "$log"; else grep '^== ' "$log"; fi
else
    status=1
    cat "$log"
fi
[ $status = 0 ] && echo "== Every suite passed." || echo "== A suite FAILED: see above."
exit $status
