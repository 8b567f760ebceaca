# The trainer of the PyTorch examples; `make ddp-image` builds it. PyTorch is copied from the tests'
# conda-forge environment, which is quicker than a download and far smaller than PyPI's build. It
# has distilgpt2 too, so that pods need no route to the Hugging Face hub, and nothing of Reknit's.
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE}
RUN --mount=type=bind,from=frameworks,target=/mnt mkdir /opt/frameworks && cd /mnt \
    && tar --create --exclude='*.a' --exclude=tests --exclude='*xgboost*' --exclude='*lightgbm*' \
        --exclude='libicu*' --exclude='libpython*' --exclude=site-packages/pip \
        --exclude='site-packages/*lightning*' --exclude='site-packages/tensorboard*' \
        bin/python* bin/torchrun bin/torch_shm_manager lib \
    | tar --extract --directory /opt/frameworks \
    && sed -i '1c #!/opt/frameworks/bin/python3' /opt/frameworks/bin/torchrun
COPY --from=models . /opt/models/
COPY docs/examples/ddp.py docs/examples/distilgpt2.py docs/examples/finetune.py /app/
# The bits of a matrix product depend on the number of threads. torch needs a name for its user.
ENV PATH=/opt/frameworks/bin:$PATH PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 USER=trainer \
    HF_HUB_CACHE=/opt/models HF_HUB_OFFLINE=1
WORKDIR /app
USER 1000:1000
