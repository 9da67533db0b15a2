# A team's servers. docs/operations.md says how to start them, and what goes into .env.
name: trainrelay

x-server: &server
  build: {context: .., dockerfile: docker/Dockerfile, target: servers}
  restart: unless-stopped

x-bucket-login: &bucket-login
  AWS_ACCESS_KEY_ID: mlflow
  AWS_SECRET_ACCESS_KEY: ${INTERNAL_SECRET:?set it in docker/.env}

services:
  prefect:
    <<: *server
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PGPASSWORD: ${INTERNAL_SECRET}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://postgres@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${ADMIN_PASSWORD:?set it in docker/.env}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_UI_STATIC_DIRECTORY: /tmp/prefect-ui
      # Otherwise a Retry within a minute of Cancel may be cancelled again.
      PREFECT_SERVER_EVENTS_MAXIMUM_WEBSOCKET_BACKFILL: PT0S
    ports: ["${BIND:-127.0.0.1}:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}

  mlflow:
    <<: *server
    # It serves the artifacts itself, so no client needs the object store's address or login.
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --app-name basic-auth
      --backend-store-uri postgresql+psycopg2://postgres@postgres/mlflow
      --artifacts-destination s3://artifacts
      --allowed-hosts ${SERVER_NAME:-localhost}:*,localhost:*,127.0.0.1:*
      --cors-allowed-origins http://${SERVER_NAME:-localhost}:5000
    environment:
      <<: *bucket-login
      PGPASSWORD: ${INTERNAL_SECRET}
      MLFLOW_S3_ENDPOINT_URL: http://objects:8333
      MLFLOW_AUTH_CONFIG_PATH: /etc/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_PASSWORD: ${ADMIN_PASSWORD}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${INTERNAL_SECRET}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    configs: [{source: mlflow-auth, target: /etc/mlflow-auth.ini}]
    ports: ["${BIND:-127.0.0.1}:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${INTERNAL_SECRET}
    configs: [{source: databases, target: /docker-entrypoint-initdb.d/databases.sql}]
    volumes: [postgres:/var/lib/postgresql/data]
    # By TCP, because the server that creates the databases listens only on a socket.
    healthcheck: {test: pg_isready -h 127.0.0.1, interval: 3s, retries: 40}

  objects:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: server -s3 -ip.bind=0.0.0.0 -master.telemetry=false
    environment: *bucket-login
    volumes: [objects:/data]

  bucket:
    <<: *server
    restart: on-failure
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "artifacts" not in [each["Name"] for each in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="artifacts")
    environment:
      <<: *bucket-login
      AWS_ENDPOINT_URL: http://objects:8333
      AWS_MAX_ATTEMPTS: "12"
    depends_on: [objects]

configs:
  databases:
    content: CREATE DATABASE prefect; CREATE DATABASE mlflow; CREATE DATABASE mlflow_auth;
  mlflow-auth:
    content: |
      [mlflow]
      default_permission = READ
      database_uri = postgresql+psycopg2://postgres@postgres/mlflow_auth
      admin_username = admin
      # Without it, each request costs a password hash.
      auth_cache_ttl_seconds = 60

volumes:
  postgres:
  objects:
