# The trainer of docs/examples/ddp-job.yaml; `make ddp-image` builds it. PyTorch is copied from the
# tests' conda-forge environment, which is quicker than a download and far smaller than PyPI's build.
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE}
RUN --mount=type=bind,from=frameworks,target=/mnt mkdir /opt/frameworks && cd /mnt \
    && tar --create --exclude='*.a' --exclude=tests --exclude='*xgboost*' --exclude='*lightgbm*' \
        --exclude='libicu*' --exclude='libpython*' --exclude=site-packages/pip \
        --exclude=site-packages/transformers --exclude='site-packages/*lightning*' \
        --exclude='site-packages/tensorboard*' \
        bin/python* bin/torch_shm_manager lib \
    | tar --extract --directory /opt/frameworks
COPY docs/examples/ddp.py /app/
# The bits of a matrix product depend on the number of threads. torch needs a name for its user.
ENV PATH=/opt/frameworks/bin:$PATH PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 USER=trainer
WORKDIR /app
USER 1000:1000
