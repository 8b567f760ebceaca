#!/usr/bin/env bash
# Usage: conda.sh TOOLS_DIR PYTHON "PROGRAM..." PACKAGE...
# Links PROGRAMs into TOOLS_DIR/bin: from PATH if all are there, else from conda-forge's PACKAGEs.
# With NAME/ in place of the programs, it makes the environment TOOLS_DIR/NAME and links nothing.
set -euo pipefail
tools=$1 python=$2
read -ra programs <<<"$3"
shift 3
prefix=$tools/${programs[0]%/}

install() {
    echo "Installing from conda-forge into $prefix: $*"
    rm -rf "$prefix"
    # Half an environment would pass for a whole one.
    trap 'rm -rf "$prefix"' EXIT
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$@"
    else
        echo "Installing with pip: py-rattler (a conda client, as micromamba is not on PATH)"
        flock "${python%/bin/*}" "$python" -m pip install --quiet --disable-pip-version-check \
            'py-rattler==0.28.*'
        "$python" "$(dirname "$0")/conda_install.py" "$prefix" "$@"
    fi
    trap - EXIT
}

if [[ ${programs[0]} == */ ]]; then
    install "$@"
    exit
fi

if ! type -P "${programs[@]}" >/dev/null; then
    install "$@"
    PATH=$prefix/bin:$PATH
fi

mkdir -p "$tools/bin"
for program in "${programs[@]}"; do
    source=$(type -P "$program")
    [ "$source" = "$tools/bin/$program" ] || ln -sf "$source" "$tools/bin/$program"
done
