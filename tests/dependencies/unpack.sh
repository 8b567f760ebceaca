#!/usr/bin/env bash
# Usage: unpack.sh PACKAGE FILE
# Makes FILE the program of that name: a link to the one on PATH, or else a copy from the Debian
# PACKAGE. That is not installed, as it would start a service.
set -euo pipefail
package=$1 file=$2
program=${file##*/}
mkdir -p "${file%/*}"
if found=$(type -P "$program"); then
    exec ln -sf "$found" "$file"
fi

echo "Unpacking $program from Debian's $package into ${file%/*}"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
if ! (cd "$scratch" && apt-get -qq -o APT::Sandbox::User=root download "$package"); then
    echo "Cannot download $package: run apt-get update, or put $program on PATH." >&2
    exit 1
fi
dpkg-deb --extract "$scratch"/*.deb "$scratch"
mv "$scratch/usr/bin/$program" "$file"
