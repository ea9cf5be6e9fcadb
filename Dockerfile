# The page, `serve`, `batch` and `attention` in a container. docs/install.md shows how to run each.
# Any base with Python 3.11 or later and its venv module will do: PyTorch's wheel brings CUDA with it.
ARG BASE=docker.io/library/python:3.12-slim
FROM ${BASE}

ARG TORCH=torch==2.13.0
ARG PIP_EXTRA_INDEX_URL
ENV PATH=/opt/sdfast/bin:$PATH
# PyTorch has a layer of its own, so that a change to sdfast does not download it again.
RUN python3 -m venv /opt/sdfast && pip install --no-cache-dir "${TORCH}"
COPY . /opt/source
ARG EXTRAS
RUN pip install --no-cache-dir "/opt/source${EXTRAS}"

# Any user may write the volume, so that `--user` can match the owner of the mounted pictures.
RUN useradd --uid 1000 --home-dir /cache sdfast \
    && install -d -m 1777 /cache && install -d -o sdfast /data
# Models and compiled kernels go under the home. PyTorch needs a name even for a user that passwd lacks.
ENV HOME=/cache USER=sdfast
VOLUME /cache
WORKDIR /data
USER 1000

EXPOSE 7860
# The start period is for a model's first download.
HEALTHCHECK --start-period=30m --timeout=10s CMD ["python", "-c", "import http.client, sys; \
server = http.client.HTTPConnection('127.0.0.1', 7860); server.request('GET', '/health'); \
sys.exit(server.getresponse().status != 200)"]
ENTRYPOINT ["sdfast"]
# This refuses to start without a login in SDFAST_AUTH, or a key in SDFAST_API_KEY.
CMD ["ui", "--host", "0.0.0.0", "--port", "7860"]
