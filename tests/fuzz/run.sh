#!/usr/bin/env bash
# Usage: run.sh PROGRAM PYTHON WORK_DIR "TARGET..." LIBFUZZER_FLAG...
# Runs the targets, or all if none is named. Each keeps its corpus in WORK_DIR/TARGET.
set -euo pipefail
program=$1 python=$2 work=$3
targets=${4:-$("$program") xgboost}
shift 4
tests=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$tests/../sidecar/python OPENBLAS_NUM_THREADS=1

# Stored formats start from the files that the unit tests hold them to.
copy_seeds() {
    case $1 in
    checkpoint) cp --backup=numbered "$tests"/unit/disk/format-*/*/*.rk corpus ;;
    manifest) cp --backup=numbered "$tests"/unit/disk/format-*/*/manifest.json "$tests"/fuzz/seeds/manifest/* corpus ;;
    roster) cp "$tests"/unit/roster/format-*.json corpus ;;
    admission | cloud | settings | watch) cp "$tests/fuzz/seeds/$1"/* corpus ;;
    esac
}

# libFuzzer exits by itself at Ctrl-C, after which bash would go on to the next target.
trap 'exit 130' INT

status=0
for target in $targets; do
    mkdir -p "$work/$target/corpus"
    cd "$work/$target"
    rm -f failed
    copy_seeds "$target"
    command=(env "REKNIT_FUZZ=$target" "$program")
    [ "$target" != xgboost ] || command=("$python" "$tests/fuzz/xgboost_wire.py")
    if "${command[@]}" -max_len=8192 -len_control=20 -timeout=25 -malloc_limit_mb=32 -reload=0 \
        -close_fd_mask=2 -exact_artifact_path=failed "$@" corpus >log 2>&1; then
        printf '  %-11s%s\n' "$target" "$(grep -E '^#[0-9]+\s+DONE' log)"
        continue
    fi
    status=1
    echo "  $target FAILED. To see it again: cd $PWD && ${command[*]} failed"
    # The first run kept the product's own messages quiet.
    { "${command[@]}" -timeout=25 -malloc_limit_mb=32 failed && tail -n 40 log; } 2>&1 || true
done
exit $status
