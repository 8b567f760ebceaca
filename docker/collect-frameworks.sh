#!/usr/bin/env bash
# Usage: collect-frameworks.sh ENVIRONMENT DIRECTORY
# Fills DIRECTORY with the part of a conda environment that the DDP example runs on.
set -euo pipefail
rm -rf "$2"
mkdir -p "$2"
unused=(
    '*.a' '*.pyi' tests 'lib*boost*' 'lib*lightgbm*' 'libicu*' 'libpython*' 'libprotoc*'
    'site-packages/pip' 'site-packages/pygments' 'site-packages/xgboost' 'site-packages/lightgbm'
)
(cd "$1" && tar --create "${unused[@]/#/--exclude=}" bin/python* bin/torch_shm_manager lib) |
    tar --extract --directory "$2"
