#!/usr/bin/env bash
# Usage: [CC=COMPILER] licenses.sh [PROGRAM...]
# Prints the licenses of the libraries that PROGRAMs load, and of the C library, which is linked into
# reknit-exec. They are the copyright files of this machine's Debian packages.
set -euo pipefail

read -ra compiler <<<"${CC:-cc}"
linked=$("${compiler[@]}" -print-file-name=libc.a)
loaded=$([ $# = 0 ] || ldd "$@" | sed -n 's|.*[[:space:]]\(/[^ ]*\) (0x.*|\1|p')
mapfile -t libraries < <(echo "$linked $loaded" | xargs realpath --no-symlinks |
    sed 's|^/usr/|/|' | sort -u)
# dpkg may know a file under /lib or under /usr/lib.
owners=$(dpkg-query --search "${libraries[@]}" "${libraries[@]/#//usr}" 2>/dev/null |
    grep -v '^diversion') || true

echo "Reknit's programs contain or load these libraries. Each package's license follows."
echo
texts=()
for library in "${libraries[@]}"; do
    package=$(grep -F -m 1 "$library" <<<"$owners" | cut -d: -f1) || true
    if [ -f "/usr/share/doc/$package/copyright" ]; then
        echo "${library##*/}: $package"
        texts+=("/usr/share/doc/$package/copyright")
    else
        echo "${library##*/}: no license found"
        echo "No Debian package has a license for ${library##*/}: add it before you pass this on." >&2
    fi
done
[ ${#texts[@]} -gt 0 ] || exit 0

# Debian keeps the long licenses apart, and refers to them.
mapfile -t common < <(grep -oh '/usr/share/common-licenses/[[:alnum:].-]*[[:alnum:]]' "${texts[@]}")
printf '%s\n' "${texts[@]}" "${common[@]}" | sort -ru | while read -r text; do
    if [ -f "$text" ]; then
        printf '\n======== %s ========\n\n' "$text"
        cat "$text"
    fi
done
