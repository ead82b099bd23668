# docker build -f docker/cpu.Dockerfile -t octavo:cpu .
FROM mambaorg/micromamba:2.3.2 AS micromamba

FROM python:3.12-slim-bookworm AS build
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY . /source
RUN /source/tools/build-wheel cpu --out /dist

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/dist,target=/dist \
    pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch \
    && pip install --no-cache-dir /dist/*.whl \
    && octavo doctor
# A published port reaches the container on its own interface, never on its loopback.
ENV OCTAVO_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["octavo", "serve"]
