# Two replicas on one Docker daemon, with Postgres and an S3 server. See docs/deployment.md.
x-replica: &replica
  image: ${CAIRN_IMAGE:-cairn-coordinator:latest}
  restart: unless-stopped
  # Longer than `drain`, so that a restart hands its turns over in good order.
  stop_grace_period: 45s
  environment:
    CAIRN_TOKEN: ${CAIRN_TOKEN:?choose the administrator token}
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a database password}
    AWS_ACCESS_KEY_ID: cairn
    AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?choose a store password}
    ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
    CLAUDE_CODE_OAUTH_TOKEN: ${CLAUDE_CODE_OAUTH_TOKEN:-}
    OPENAI_API_KEY: ${OPENAI_API_KEY:-}
  volumes:
    - ./cairn.toml:/etc/cairn/cairn.toml:ro
    # Sandboxes are the replicas' siblings on the host's daemon.
    - /var/run/docker.sock:/var/run/docker.sock
  depends_on:
    postgres:
      condition: service_healthy
    s3:
      condition: service_healthy

services:
  cairn-1:
    <<: *replica
    ports: ["127.0.0.1:7411:7411"]

  cairn-2:
    <<: *replica
    ports: ["127.0.0.1:7412:7411"]

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    restart: unless-stopped
    environment:
      POSTGRES_USER: cairn
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a database password}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=cairn]
      interval: 2s
      retries: 30

  s3:
    image: ${S3_IMAGE:-chrislusf/seaweedfs:4.18}
    restart: unless-stopped
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=1024
      -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: cairn
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?choose a store password}
    volumes:
      - store:/data
    # Ready once the bucket exists, which the first checks see to.
    healthcheck:
      test: >-
        test -e /tmp/has-bucket || {
        printf '%s\n' 's3.bucket.create -name cairn' s3.bucket.list | weed shell | grep -q 'cairn.*size' &&
        touch /tmp/has-bucket; }
      interval: 3s
      retries: 30

volumes:
  database:
  store:
