# For local development: PostgreSQL and two nodes behind nginx, on http://127.0.0.1:4437.
# With a bucket for old data: ARCHIVE_URL=s3://history docker compose --profile archive up
x-node: &node
  build:
    context: .
    dockerfile: server/Dockerfile
  # Only the load balancer is published, and only on loopback.
  command: ["serve", "--allow-anonymous"]
  environment:
    TAILWATER_DATABASE_URL: postgres://tailwater:tailwater@postgres/tailwater
    # Without it, a web page that points its own name at 127.0.0.1 would pass for the server's origin.
    TAILWATER_PUBLIC_URL: http://127.0.0.1:4437
    TAILWATER_ARCHIVE_URL: ${ARCHIVE_URL:-}
    AWS_ENDPOINT_URL: http://bucket:8333
    AWS_ACCESS_KEY_ID: tailwater
    AWS_SECRET_ACCESS_KEY: tailwater
  # A drain can take database_wait and 6 s more. After Docker's default of 10 s it would be killed.
  stop_grace_period: 20s
  depends_on:
    postgres:
      condition: service_healthy
  healthcheck:
    test: ["CMD", "curl", "--fail", "--silent", "http://127.0.0.1:4437/readyz"]
    interval: 2s
    timeout: 3s
    retries: 30

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: tailwater
      POSTGRES_PASSWORD: tailwater
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: the server that runs during the first set-up listens on a socket only.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=tailwater"]
      interval: 2s
      timeout: 3s
      retries: 30

  # An S3 server. It creates a bucket on its first upload.
  bucket:
    image: chrislusf/seaweedfs:4.18
    profiles: [archive]
    command: ["server", "-s3", "-dir=/data"]
    environment:
      AWS_ACCESS_KEY_ID: tailwater
      AWS_SECRET_ACCESS_KEY: tailwater
    volumes:
      - bucket:/data

  node1: *node
  node2: *node

  nginx:
    image: nginx:stable-alpine
    user: nginx
    stop_grace_period: 20s
    entrypoint: ["nginx", "-p", "/tmp", "-e", "stderr", "-c", "/etc/nginx/nginx.conf", "-g", "daemon off;"]
    volumes:
      - ./server/nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      - "127.0.0.1:4437:4437"
    depends_on:
      node1:
        condition: service_healthy
      node2:
        condition: service_healthy
    healthcheck:
      test: ["CMD", "wget", "-q", "-O", "/dev/null", "http://127.0.0.1:4437/readyz"]
      interval: 2s
      timeout: 3s
      retries: 30

volumes:
  postgres:
  bucket:
