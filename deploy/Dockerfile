# Build from the repository's root: docker build -f deploy/Dockerfile .
# This file uses no BuildKit features, because Ubuntu's and Debian's Docker packages lack BuildKit.

# The base is Debian 12, because the CUDA 12 headers conflict with the C library of Debian 13.
# NVIDIA's own images are unsuitable: they reject many drivers that are older than their CUDA
# version (NVIDIA_REQUIRE_CUDA), and their forward-compatibility libraries do not work on GeForce
# cards.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS build
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates g++ libssl-dev python3-dev python3-venv
WORKDIR /src
COPY build_support /src/build_support
RUN python3 -m venv /opt/tools && /opt/tools/bin/python -m build_support.cuda_compiler 12 /opt/cuda
ENV PATH=/opt/cuda/bin:$PATH
COPY CMakeLists.txt README.md pyproject.toml /src/
COPY deploy/build.sh deploy/constraints.txt deploy/healthcheck.py /src/deploy/
COPY native /src/native
COPY client /src/client
COPY server /src/server
# If this is empty, the image gets the default architectures: sm_80, sm_86, sm_89, sm_90 and PTX.
ARG HOTROWS_CUDA_ARCHITECTURES=
ARG EXTRAS=cuda12,plot
ARG CMAKE_ARGS=
RUN bash deploy/build.sh /opt/hotrows

# This stage needs no CUDA installation. cudart is linked statically, cuBLASLt and cuDNN come as
# wheels, and the host provides the driver.
FROM ${BASE_IMAGE}
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends libssl3 python3 \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 hotrows \
 && useradd --uid 10001 --gid 10001 --home-dir /data --shell /usr/sbin/nologin hotrows \
 && install -d -o hotrows -g hotrows /data
COPY --from=build /opt/hotrows /opt/hotrows

# GKE mounts the driver at /usr/local/nvidia, but does not add it to the dynamic loader's path.
ENV PATH=/opt/hotrows/bin:$PATH:/usr/local/nvidia/bin
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
# The "utility" capability provides NVML, which reports the GPU's utilisation and temperature.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# These addresses are not loopback, so the server starts only if it is given a token.
ENV HOTROWS_LISTEN=0.0.0.0:50051
ENV HOTROWS_LANE_PORT=50052
ENV HOTROWS_METRICS=0.0.0.0:9464

USER 10001:10001
# Tables are stored in the default directory, ./hotrows-data. That leaves the rest of the volume
# free for a backup's hard links, and leaves HOTROWS_DATA unset, as --in-memory requires. A new
# volume inherits the owner of this folder.
WORKDIR /data
VOLUME /data
EXPOSE 50051 50052 9464
# The check fails during recovery, hence the long start period, which ends at the first success.
HEALTHCHECK --interval=10s --timeout=5s --start-period=1800s --retries=3 \
  CMD ["python3", "-I", "/opt/hotrows/bin/healthcheck.py"]
ENTRYPOINT ["hotrows"]
CMD ["serve"]
