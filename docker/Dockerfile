# Build from the root of the checkout: docker build -f docker/Dockerfile -t NAME .
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1 \
    DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true PREFECT_SERVER_ANALYTICS_ENABLED=false
RUN useradd --create-home --uid 1000 trainrelay
WORKDIR /home/trainrelay
COPY constraints.txt /opt/constraints.txt

# Prefect's and MLflow's servers, for compose.yaml.
FROM base AS servers
RUN pip install -c /opt/constraints.txt prefect "mlflow[auth]" boto3 psycopg2-binary
USER 1000

# A job of a Docker or Kubernetes pool. CUDA's libraries come with torch, and the driver from the host.
FROM base AS job
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# torch.compile needs a compiler. tini passes signals on, and reaps what a killed trainer leaves.
RUN apt-get update && apt-get install -y --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=vision,text,hub
RUN --mount=target=/checkout pip install -c /opt/constraints.txt "/checkout[$EXTRAS]" boto3 psycopg2-binary
USER 1000
ENTRYPOINT ["tini", "--"]
