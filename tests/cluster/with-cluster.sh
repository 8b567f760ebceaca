#!/usr/bin/env bash
# Usage: with-cluster.sh PYTHON test|demo ARGUMENT...
# Builds the images and runs PYTHON with what a cluster takes, or says why none can be had.
set -euo pipefail
python=("$1" -B)
purpose=$2
shift 2

# $2 is the exit status in CI.
give_up() {
    if [ "$purpose" = demo ]; then
        echo "No cluster can be had: $1. Point KUBECONFIG at one, such as kind's." >&2
        exit 1
    fi
    echo "SKIPPED the cluster tests: $1. Point KUBECONFIG at a cluster to run them." >&2
    [ "${CI:-}" != true ] || exit "$2"
    exit 0
}

if [ -z "${KUBECONFIG:-}" ]; then
    if [ "$(id -u)" -ne 0 ]; then
        echo "A local cluster needs root, so it runs under sudo."
        sudo true || give_up "a local cluster needs root, and sudo failed" 1
        python=(sudo "--preserve-env=REKNIT_BUILD,REKNIT_LAB" "${python[@]}")
    fi
    # A crash of the check prints no obstacle, and ends this script.
    obstacle=$("${python[@]}" tests/cluster/lab.py check)
    [ -z "$obstacle" ] || give_up "$obstacle" 0
fi

"$MAKE" --no-print-directory cluster-tools || give_up "Kubernetes could not be installed" 1
images=(image digits-image)
[ -z "${THOROUGH:-}" ] || images+=(ddp-image)
"$MAKE" --no-print-directory -j2 "${images[@]}"
exec "${python[@]}" "$@"
