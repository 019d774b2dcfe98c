# moe_ep with all its transports, and its tests in /moe_ep. This recipe has not been built.
#   docker build -f deploy/Dockerfile -t moe_ep .
#   docker run --rm --gpus all --ipc host --ulimit memlock=-1 moe_ep
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# RDMA's user-space drivers are for NCCL and UCX between nodes.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      g++ make python3-dev python3-venv libgtest-dev ibverbs-providers libssl3t64 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /moe_ep
COPY . .
# PyTorch's wheel brings NCCL and NVSHMEM, and `make setup` adds NIXL.
RUN BUILD_NCCL_EP=1 BUILD_NIXL_EP=1 make setup && rm -rf build /root/.cache
ENV PATH=/moe_ep/.venv/bin:$PATH

CMD ["tests/run_tests.sh", "smoke"]
