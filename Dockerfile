FROM python:3.11-slim

COPY pyproject.toml constraints.txt README.md LICENSE /build/
COPY src /build/src
RUN pip install --no-cache-dir --constraint /build/constraints.txt "/build[service]" \
    && useradd --uid 1000 bidshade \
    && install --directory --owner bidshade /data

USER bidshade
# /data holds the state or the spool, and the kernel cache, so that only the first start compiles the kernels.
WORKDIR /data
VOLUME /data
ENV NUMBA_CACHE_DIR=/data/kernels

EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=180s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz', timeout=5)"]
ENTRYPOINT ["bidshade"]
CMD ["serve", "--host", "0.0.0.0"]
