#!/usr/bin/env bash
# Usage: system.sh check|install GROUP...
# Names, or installs, the Debian packages that GROUPs need and this machine lacks. Each need is
# probed for, so whatever came from another source (Docker's containerd, say) is left alone.
set -euo pipefail

missing=()

need() {
    local package=$1
    shift
    "$@" >/dev/null 2>&1 || missing+=("$package")
}

has_command() { PATH=$PATH:/usr/sbin:/sbin command -v "$1"; }
has_header() { "${CC:-cc}" -E -include "$1" -x c /dev/null; }
has_libfuzzer() { compgen -G "$("${FUZZ_CC:-clang}" -print-resource-dir)/lib/*/libclang_rt.fuzzer*"; }
has_cni_plugins() { test -x /usr/lib/cni/bridge || test -x /opt/cni/bin/bridge; }
has_browser() { has_command chromium-headless-shell || has_command chromium; }
has_image_builder() { docker info || has_command podman || has_command buildah; }
has_image_base() { test -n "${BASE_IMAGE:-}" || docker info || has_command podman; }
can_get_image_base() { has_image_base || has_command mmdebstrap; }

probe() {
    case $1 in
    build)
        need gcc has_command "${CC:-cc}"
        need libc6-dev has_header stdio.h
        need pkg-config has_command pkg-config
        need libcurl4-openssl-dev pkg-config --exists libcurl
        need libcjson-dev pkg-config --exists libcjson
        need libwebsockets-dev pkg-config --exists libwebsockets
        need libssl-dev pkg-config --exists openssl
        need libxxhash-dev pkg-config --exists libxxhash
        ;;
    unit)
        need libcriterion-dev pkg-config --exists criterion
        need nftables has_command nft
        ;;
    fuzz)
        need clang has_command "${FUZZ_CC:-clang}"
        need libclang-rt-dev has_libfuzzer
        ;;
    python) need python3-venv python3 -c 'import ensurepip, venv' ;;
    bench)
        need openmpi-bin has_command mpirun
        need libopenmpi-dev pkg-config --exists ompi-c
        need iproute2 has_command tc
        need openssl has_command openssl
        ;;
    arm)
        need gcc-aarch64-linux-gnu has_command aarch64-linux-gnu-gcc
        need libc6-dev-arm64-cross aarch64-linux-gnu-gcc -E -include stdio.h -x c /dev/null
        need qemu-user has_command qemu-aarch64
        ;;
    local)
        need openssl has_command openssl
        need iproute2 has_command ip
        need nftables has_command nft
        ;;
    browser) need chromium-headless-shell has_browser ;;
    lint) need shellcheck has_command shellcheck ;;
    image)
        need buildah has_image_builder
        need mmdebstrap can_get_image_base
        ;;
    base-image) need mmdebstrap has_command mmdebstrap ;;
    nodes)
        need gcc has_command cc
        need libc6-dev has_header stdio.h
        need openssl has_command openssl
        need containerd has_command containerd
        need runc has_command runc
        need containernetworking-plugins has_cni_plugins
        need iproute2 has_command ip
        need iptables has_command iptables
        need nftables has_command nft
        ;;
    *)
        echo "system.sh: no group is called $1" >&2
        exit 2
        ;;
    esac
}

mode=$1
shift
for group in "$@"; do
    probe "$group"
done
[ ${#missing[@]} -gt 0 ] || exit 0
mapfile -t missing < <(printf '%s\n' "${missing[@]}" | sort -u)

if [ "$mode" = check ] || ! has_command apt-get >/dev/null; then
    echo "Some packages are missing. On Debian or Ubuntu, install them with:" >&2
    echo "  sudo apt-get install ${missing[*]}" >&2
    exit 1
fi

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
if [ "$(id -u)" -ne 0 ]; then
    has_command sudo >/dev/null || exec "$0" check "$@"
    apt=(sudo "${apt[@]}")
fi
echo "Installing with apt-get: ${missing[*]}"
# One unreachable third-party source fails the update, though the packages may well be there.
"${apt[@]}" update || echo "apt-get update failed; trying the package lists at hand" >&2
"${apt[@]}" install --yes --no-install-recommends --no-remove "${missing[@]}" >/dev/null
