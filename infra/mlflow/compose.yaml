# MLflow on PostgreSQL, with S3-compatible storage for its artifacts and for a store.
#   (umask 077 && ./make-env > .env) && docker compose up -d
# Ports bind to loopback, unless LISTEN in .env is a private address of this machine.
# If clients use a host name, set SERVER_NAME in .env to that name.
name: detsweep-mlflow

x-s3-account: &s3-account
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?run ./make-env > .env}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?run ./make-env > .env}

x-s3-client: &s3-client
  <<: *s3-account
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-detsweep: &detsweep
  image: detsweep
  build: {context: ../.., dockerfile: infra/Dockerfile}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${PGPASSWORD:?run ./make-env > .env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 2s
      retries: 60

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway authenticates, so the other services bind to the container's loopback.
    command: >-
      server -dir=/data -master.telemetry=false -master.peers=none -ip=127.0.0.1 -ip.bind=127.0.0.1
      -master.volumeSizeLimitMB=1024 -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *s3-account
    ports: ["${LISTEN:-127.0.0.1}:8333:8333"]
    volumes: [s3:/data]

  buckets:
    <<: *detsweep
    restart: on-failure
    depends_on: [s3]
    environment: *s3-client
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        for name in {"artifacts", "store"} - {b["Name"] for b in s3.list_buckets()["Buckets"]}:
            s3.create_bucket(Bucket=name)

  mlflow:
    <<: *detsweep
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
      buckets: {condition: service_completed_successfully}
    environment:
      <<: *s3-client
      PGPASSWORD: ${PGPASSWORD:?run ./make-env > .env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      # MLflow returns 403 for any other host name, and for browser writes from any other origin.
      MLFLOW_SERVER_ALLOWED_HOSTS:
        mlflow:5000,localhost:5000,127.0.0.1:5000,${LISTEN:-127.0.0.1}:5000,${SERVER_NAME:-mlflow}:5000
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS:
        http://mlflow:5000,http://${LISTEN:-127.0.0.1}:5000,http://${SERVER_NAME:-mlflow}:5000
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 2
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow
      --artifacts-destination s3://artifacts
    ports: ["${LISTEN:-127.0.0.1}:5000:5000"]

volumes:
  postgres:
  s3:
