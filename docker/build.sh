#!/usr/bin/env bash
# Usage: [BASE_IMAGE=NAME] build.sh DOCKERFILE IMAGE ARCHIVE [BUILD_FLAG...]
# Builds IMAGE from the repository's root and saves it, with whichever builder works here.
set -euo pipefail
dockerfile=$1 image=$2 archive=$3
shift 3

if docker info &>/dev/null; then
    builder=docker
elif podman info &>/dev/null; then
    builder=podman
else
    builder=buildah
fi

has_image() {
    case $builder in
    buildah) buildah inspect --type image "$1" ;;
    *) "$builder" image inspect "$1" ;;
    esac &>/dev/null
}

import_image() {
    local root_archive=$1 name=$2 container
    if [ "$builder" = buildah ]; then
        container=$(buildah from scratch)
        buildah add --quiet "$container" "$root_archive" /
        buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
            "$container"
        buildah commit --quiet --rm "$container" "$name"
    else
        "$builder" import "$root_archive" "$name"
    fi >/dev/null
}

# This machine's release of Debian or Ubuntu, from its own mirrors and trusting what it trusts.
make_base() {
    local release=$1 name=$2 sources trust=/etc/ssl/certs/ca-certificates.crt
    # shellcheck disable=SC2016 # apt expands these
    sources=$(apt-get indextargets --format '$(ORIGIN) deb $(REPO_URI) $(RELEASE) $(COMPONENT)' \
        'Created-By: Packages' | sed -n 's/^\(Debian\|Ubuntu\) \(deb .* \(main\|universe\)\)$/\2/p')
    if [ -z "$sources" ]; then
        echo "apt knows no Debian or Ubuntu mirror: run apt-get update, or set BASE_IMAGE" >&2
        exit 1
    fi
    echo "Making the base image $name with mmdebstrap"
    mmdebstrap --quiet --variant=apt --include=ca-certificates --dpkgopt=force-unsafe-io \
        --customize-hook="upload $trust $trust" \
        "$release" "$archive.base.tar" - < <(sort -u <<<"$sources")
    import_image "$archive.base.tar" "$name"
    rm "$archive.base.tar"
}

# buildah alone is the sign of a machine with no container engine, and often with no registry.
choose_base() {
    BASE_IMAGE=$(sed -n 's/^ARG BASE_IMAGE=//p' "$dockerfile")
    if [ "$builder" != buildah ]; then
        if has_image "$BASE_IMAGE" || "$builder" pull --quiet "$BASE_IMAGE"; then
            return
        fi
        tests/dependencies/system.sh install base-image
    fi
    local release
    release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    BASE_IMAGE=localhost/reknit-base:$release
    has_image "$BASE_IMAGE" || make_base "$release" "$BASE_IMAGE"
}

mkdir -p "$(dirname "$archive")"
if [ -z "${BASE_IMAGE:-}" ]; then
    # Two images may be building at once, and they share the base.
    exec {lock}<docker
    flock "$lock"
    choose_base
    flock --unlock "$lock"
fi

echo "Building $image on $BASE_IMAGE with $builder"
arguments=(--file "$dockerfile" --tag "$image" --build-arg "BASE_IMAGE=$BASE_IMAGE" "$@" .)
rm -f "$archive"
if [ "$builder" = buildah ]; then
    buildah build --quiet --layers --isolation chroot "${arguments[@]}"
    buildah push --quiet "$image" "docker-archive:$archive:$image"
else
    "$builder" build "${arguments[@]}"
    "$builder" save --output "$archive" "$image"
fi
echo "Saved $image as $archive"
