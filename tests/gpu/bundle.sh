#!/usr/bin/env bash
# Usage: bundle.sh BUILD ARCHIVE [PATH...]
# Packs what run_on_gpu.py needs, laid out as in a checkout. The paths are under BUILD.
set -euo pipefail
build=$1 archive=$2
shift 2
limit=60000000
tree=${archive%.tar.gz}

rm -rf "$tree"
mkdir -p "$tree/build/bin" "$tree/build/lib/system"
cp --parents -r sidecar/python/reknit tests/pytest.ini tests/gpu/*.py tests/support "$tree"
cp --parents tests/frameworks/{conftest,test_live_state}.py tests/trainers/torch/live_loops.py "$tree"
tar -C "$build" -c bin/reknit-exec lib/libreknit.so lib/libreknit.so.0 pytest "$@" |
    tar -C "$tree/build" -x
sidecar/cli/copy-python.sh "$tree/build/lib"
cp "$build/tests/relocatable/reknit" "$tree/build/bin"

# glibc's own stay behind. libreknit is loaded beside the host's Python and CUDA, so it needs the
# host's glibc anyway, and carrying a loader for the sidecar would gain nothing.
ldd "$tree/build/bin/reknit" | awk '$2 == "=>" { print $3 }' |
    grep -Ev '/(lib(c|m|dl|rt|pthread|resolv)\.so|ld-linux)' | xargs cp -t "$tree/build/lib/system"
sidecar/cli/licenses.sh "$build/bin/reknit" >"$tree/LICENSES-third-party.txt"
glibc=$(find "$tree/build" -path "*/pytest" -prune -o -type f \( -path "*/bin/*" -o -name "*.so*" \) \
    -exec readelf --version-info {} + |
    grep -o 'GLIBC_[0-9.]\+' | cut -d_ -f2 | sort -V | tail -n 1)
echo "$glibc" >"$tree/build/needs-glibc"
if ldd "$tree/build/bin/reknit" | grep -E 'lib(curl|websockets|cjson|ssl)' | grep -v /lib/system/; then
    echo "The bundle's reknit would load those from the host." >&2
    exit 1
fi

tar -C "$(dirname "$tree")" --exclude=__pycache__ --owner=0 --group=0 -czf "$archive" \
    "$(basename "$tree")"
size=$(stat -c %s "$archive")
echo "$archive: $((size / 1000000)) MB, for glibc $glibc or newer."
rm -r "$tree"
if ((size >= limit)); then
    echo "That is over the limit of $((limit / 1000000)) MB." >&2
    exit 1
fi
echo "Unpack it, and run: python3 $(basename "$tree")/tests/gpu/run_on_gpu.py"
