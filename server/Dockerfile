# From the repository's root: docker build -f server/Dockerfile -t tailwater .
# .ci/release replaces this stage with a directory that has the binary.
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=locked \
    cargo build --release --locked --package tailwater \
    && cp target/release/tailwater /tailwater

FROM debian:bookworm-slim
# Certificates for TLS to PostgreSQL and to webhooks; curl for health checks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /var/lib/tailwater tailwater
COPY --from=build /tailwater /usr/local/bin/tailwater
USER 10001
# Without a database URL, the SQLite store is made under this directory.
WORKDIR /var/lib/tailwater
ENV TAILWATER_LISTEN=0.0.0.0:4437
EXPOSE 4437
ENTRYPOINT ["tailwater"]
CMD ["serve"]
