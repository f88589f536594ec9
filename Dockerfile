# Python's own image carries the C headers that Triton needs. CUDA comes with PyTorch's wheels.
FROM python:3.11-slim

# The kernels are compiled when a stage starts. KubeRay's default probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# A layer of its own, so that a change to the code does not download it again.
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.13.0

COPY pyproject.toml README.md /src/
COPY raysharded /src/raysharded
RUN pip install --no-cache-dir "/src[datasets]"

RUN useradd --create-home --uid 1000 raysharded
# By number, or Kubernetes cannot tell that it is not root.
USER 1000
WORKDIR /home/raysharded
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
# GKE mounts the driver there, and leaves it to the image to look for it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
CMD ["raysharded", "--help"]
