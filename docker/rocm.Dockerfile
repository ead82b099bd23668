# docker build -f docker/rocm.Dockerfile -t octavo:rocm .
ARG ROCM=7.1
FROM mambaorg/micromamba:2.3.2 AS micromamba

# hipcc compiles against its host's C library, so the host must be as old as manylinux_2_28.
FROM rocm/dev-almalinux-8:${ROCM} AS build
ARG ARCHS=release
COPY --from=micromamba /bin/micromamba /usr/local/bin/
RUN micromamba create --yes --prefix /python --channel conda-forge python=3.12 pip
COPY . /source
RUN /python/bin/python /source/tools/build-wheel rocm --archs "$ARCHS" --out /dist

# torch's ROCm wheel brings the HIP runtime.
FROM python:3.12-slim-bookworm
ARG ROCM
RUN --mount=from=build,source=/dist,target=/dist \
    pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/rocm$ROCM" torch \
    && pip install --no-cache-dir /dist/*.whl \
    && octavo doctor --device cpu
# A published port reaches the container on its own interface, never on its loopback.
ENV OCTAVO_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["octavo", "serve"]
