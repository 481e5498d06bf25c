# Core with its bundled plugins, for NVIDIA GPUs. This image has never been built: it has only been checked with hadolint.
#   docker build -t core .                                   (sm80 to sm90)
#   docker build -t core --build-arg PLATFORM=blackwell .    (sm100 and later)

# The devel image, because FlashInfer compiles kernels with nvcc, and Triton compiles its launcher with gcc.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Ubuntu removes superseded versions from its archive, so pinning them would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/core \
    && useradd --uid 10001 --create-home --home-dir /cache core
ENV PATH=/opt/core/bin:$PATH

# It names a file in constraints/, which pins torch and the kernel libraries.
ARG PLATFORM=cuda
WORKDIR /src
COPY constraints constraints
# torch gets a layer of its own, which a change to the source does not rebuild.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c "constraints/$PLATFORM.txt" torch

COPY pyproject.toml README.md LICENSE ./
COPY core core
COPY plugins plugins
RUN set -- '.[media]' \
    && for plugin in plugins/*/; do set -- "$@" "./${plugin%/}[cuda]"; done \
    && pip install --no-cache-dir -c "constraints/$PLATFORM.txt" "$@"

# Downloads, compiled kernels and the probe's results all go under the home folder, so one volume keeps them.
USER 10001
ENV HOME=/cache
WORKDIR /cache
VOLUME /cache
EXPOSE 30000

# tini passes SIGTERM on to the server, which drains, and it reaps any orphaned process.
ENTRYPOINT ["tini", "--", "core"]
CMD ["--help"]
