# The sidecar and the operator. The context is the repository's root; `make image` builds it.
# BASE_IMAGE is any Debian 12 or Ubuntu 22.04 image, or a later one.
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE} AS build
RUN apt-get -qq update \
    && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
        gcc libc6-dev make pkg-config \
        libcjson-dev libcurl4-openssl-dev libssl-dev libwebsockets-dev libxxhash-dev >/dev/null
COPY . /src
RUN make -C /src -s -j"$(nproc)" CFLAGS=-O2 LDFLAGS=-s \
    && /src/docker/collect-runtime.sh /src/build /runtime

# No shell and no package manager: the programs, and the libraries that they load.
FROM scratch
COPY --from=build /runtime /
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/reknit"]
