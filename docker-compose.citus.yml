# Puts docker-compose.yml on Citus, with a coordinator, two workers and eight shards:
#   docker compose -f docker-compose.yml -f docker-compose.citus.yml up
x-citus: &citus
  image: citusdata/citus:13.2.0
  environment:
    POSTGRES_USER: tailwater
    POSTGRES_PASSWORD: tailwater
    # With these the servers reach each other.
    PGUSER: tailwater
    PGPASSWORD: tailwater
  healthcheck:
    test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=tailwater"]
    interval: 2s
    timeout: 3s
    retries: 30

# The certificate that Citus makes for itself is of a version that nodes cannot use.
x-url: &url
  TAILWATER_DATABASE_URL: postgres://tailwater:tailwater@postgres/tailwater?sslmode=disable

x-node: &node
  environment: *url
  depends_on:
    migrate:
      condition: service_completed_successfully

services:
  # The coordinator.
  postgres:
    <<: *citus
    volumes:
      - coordinator:/var/lib/postgresql/data
  worker1:
    <<: *citus
    volumes:
      - worker1:/var/lib/postgresql/data
  worker2:
    <<: *citus
    volumes:
      - worker2:/var/lib/postgresql/data

  add-workers:
    <<: *citus
    healthcheck:
      disable: true
    entrypoint:
      - psql
      - --host=postgres
      - --command=SELECT citus_set_coordinator_host('postgres'), citus_add_node('worker1', 5432), citus_add_node('worker2', 5432)
    depends_on:
      postgres:
        condition: service_healthy
      worker1:
        condition: service_healthy
      worker2:
        condition: service_healthy

  migrate:
    build:
      context: .
      dockerfile: server/Dockerfile
    command: ["migrate", "--shards", "8"]
    environment: *url
    depends_on:
      add-workers:
        condition: service_completed_successfully

  node1: *node
  node2: *node

volumes:
  coordinator:
  worker1:
  worker2:
