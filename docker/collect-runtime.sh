#!/bin/sh
# Usage: collect-runtime.sh BUILD_DIR ROOT
# Fills ROOT with the programs, the shared libraries that they load, and those libraries' licences.
set -eu
build=$1 root=$2

mkdir -p "$root/usr/local/bin" "$root/usr/local/lib"
cp "$build/bin/reknit" "$build/bin/reknit-exec" "$build/bin/reknit-operator" "$root/usr/local/bin"
cp -P "$build"/lib/libreknit.so* "$root/usr/local/lib"
"$(dirname "$0")/../sidecar/cli/copy-python.sh" "$root/usr/local/lib"

libraries=$(ldd "$build/bin/reknit" "$build/bin/reknit-operator" |
    sed -n 's|.*[[:space:]]\(/[^ ]*\) (0x.*|\1|p' | sort -u)
for library in $libraries; do
    cp --dereference --parents "$library" "$root"
done

mkdir -p "$root/usr/share/doc/reknit"
"$(dirname "$0")/../sidecar/cli/licenses.sh" "$build/bin/reknit" "$build/bin/reknit-operator" \
    >"$root/usr/share/doc/reknit/LICENSES-third-party.txt"
