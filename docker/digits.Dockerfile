# The trainer of docs/examples/digits-job.yaml; `make digits-image` builds it. It has its own copy
# of the Python package, so that it also runs without reknit-exec, which supplies the sidecar's.
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE}
RUN apt-get -qq update \
    && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
        python3-venv >/dev/null \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN python3 -m venv /opt/venv && pip install --quiet --no-cache-dir numpy scikit-learn

COPY sidecar/python/reknit /app/reknit
COPY docs/examples/digits.py /app/
WORKDIR /app
USER 1000:1000
