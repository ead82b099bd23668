# docker build -f docker/cuda.Dockerfile --build-arg CUDA=cu130 -t octavo:cu130 .
# It needs no CUDA image: the wheel has its runtime linked in, and torch brings its own libraries.
FROM mambaorg/micromamba:2.3.2 AS micromamba

FROM python:3.12-slim-bookworm AS build
ARG CUDA=cu130
ARG ARCHS=release
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY . /source
RUN /source/tools/build-wheel "$CUDA" --archs "$ARCHS" --out /dist

FROM python:3.12-slim-bookworm
ARG CUDA=cu130
RUN --mount=from=build,source=/dist,target=/dist \
    pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/$CUDA" torch \
    && pip install --no-cache-dir /dist/*.whl \
    && octavo doctor --device cpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A published port reaches the container on its own interface, never on its loopback.
ENV OCTAVO_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["octavo", "serve"]
