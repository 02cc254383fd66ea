# turnmill with your agents. Build it from the root of the repository:
#
#   docker build -f deploy/Dockerfile --build-arg AGENTS_DIR=deploy/agents -t turnmill .
FROM python:3.11-slim-bookworm

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore

# curl is for health checks, and bubblewrap for the tools that run code.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home turnmill

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY turnmill /src/turnmill
ARG EXTRAS=parquet
RUN pip install -c /src/constraints.txt "/src[flower,${EXTRAS}]"
# The extra `browser` drives a Chromium that it does not bring.
RUN if pip show -q playwright 2>/dev/null; then \
        apt-get update && apt-get install -y --no-install-recommends chromium \
        && rm -rf /var/lib/apt/lists/*; \
    fi

WORKDIR /agents
ARG AGENTS_DIR=deploy/agents
COPY --chown=10001:10001 ${AGENTS_DIR} ./
RUN if [ -f requirements.txt ]; then pip install -r requirements.txt && pip check; fi

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
CMD ["turnmill", "--help"]
