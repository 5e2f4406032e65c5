# From the repository's root: docker build -f deploy/Dockerfile -t smallfirst .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/smallfirst && /opt/smallfirst/bin/pip install --no-cache-dir ".[serve,postgres,anthropic]"

FROM python:3.11-slim
COPY --from=build /opt/smallfirst /opt/smallfirst
RUN useradd --uid 10001 --create-home smallfirst && install -d -o smallfirst /data
USER 10001
WORKDIR /data
# Students' encoders are downloaded once, into the volume.
ENV PATH=/opt/smallfirst/bin:$PATH HF_HOME=/data/huggingface SMALLFIRST_CACHE=/data/cache
EXPOSE 8000
HEALTHCHECK --interval=5s --start-period=120s \
  CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz', timeout=3)"]
ENTRYPOINT ["smallfirst"]
CMD ["--help"]
