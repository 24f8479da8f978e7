# One image for heads, workers and the MLflow server. From the repository's root:
#   docker build -f infra/Dockerfile -t detsweep .
# torch's wheels include CUDA, so the host needs only NVIDIA's driver and container toolkit.
# The default wheel needs driver 580 and a Turing GPU or newer. For older ones, add, for instance:
#   --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
FROM python:3.14-slim-bookworm
ARG TORCH_INDEX=

# KubeRay's probes use wget, the VM launcher rsync, torch.compile a compiler, and NCCL the verbs
# libraries if there is InfiniBand.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        g++ ibverbs-providers libibverbs1 openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision

COPY pyproject.toml README.md /source/
COPY detectors /source/detectors
COPY detsweep /source/detsweep
COPY orchestrator /source/orchestrator
COPY experiments /source/experiments
RUN pip install --no-cache-dir "/source[server,transformers]" && rm -rf /source

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# Without this file, a Ray head queries cloud metadata addresses.
RUN echo '{}' > /home/ray/ray_bootstrap_config.yaml

# GKE mounts the driver in /usr/local/nvidia.
ENV HOME=/home/ray \
    PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    DO_NOT_TRACK=true \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["detsweep", "--help"]
