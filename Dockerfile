# conda-forge has a CPU-only PyTorch. The one that pip finds on Linux brings gigabytes of CUDA.
FROM mambaorg/micromamba:2 AS build
USER root
RUN micromamba create --yes --prefix /opt/raise --channel conda-forge \
    python=3.11 pip pytorch-cpu=2.13.0
WORKDIR /source
COPY . .
RUN /opt/raise/bin/python -m pip install --no-cache-dir --constraint constraints.txt .

FROM debian:bookworm-slim
RUN useradd --uid 10001 --create-home raise && install -d -o raise -g raise /data /var/cache/raise
COPY --from=build /opt/raise /opt/raise
ENV PATH=/opt/raise/bin:$PATH RAISE_HOST=0.0.0.0 RAISE_PORT=8000 RAISE_DATA_DIR=/data
# Numba reads a cache only from a folder that it can write to, which site-packages is not.
ENV NUMBA_CACHE_DIR=/var/cache/raise
USER 10001
RUN python -m raise_cli.precompile
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['RAISE_PORT']), timeout=4); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["raise-scheduler"]
CMD ["serve"]
