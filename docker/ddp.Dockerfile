# The trainer of docs/examples/ddp-job.yaml; `make ddp-image` builds it. PyTorch is copied from the
# tests' conda-forge environment, which is quicker than a download and far smaller than PyPI's build.
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE}
COPY --from=frameworks . /opt/frameworks
COPY sidecar/python/reknit /app/reknit
COPY docs/examples/ddp.py /app/
# The bits of a matrix product depend on the number of threads. torch wants a name for its user.
ENV PATH=/opt/frameworks/bin:$PATH PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 USER=trainer
WORKDIR /app
USER 1000:1000
