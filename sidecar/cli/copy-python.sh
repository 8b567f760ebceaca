#!/bin/sh
# Usage: copy-python.sh LIB_DIR
# Copies what the sidecar gives to a trainer's Python into LIB_DIR, beside libreknit.
set -eu
target=$1/reknit-python

rm -rf "$target"
mkdir -p "$target"
tar -C "$(dirname "$0")/../python" --exclude=__pycache__ --exclude='*.so' -c reknit \
    -C startup sitecustomize.py on-path | tar -C "$target" --no-same-owner -x
chmod -R a+rX "$target"
