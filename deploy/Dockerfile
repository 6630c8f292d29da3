# From the repository's root: docker build -f deploy/Dockerfile -t kvgate .
FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/src/target \
    cargo build --release --locked --package kvgate && cp target/release/kvgate /kvgate

FROM debian:trixie-slim
# UCX and verbs are loaded at run time. Without them, links are on QUIC.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates ibverbs-providers libucx0 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /kvgate /usr/local/bin/kvgate
USER 65532:65532
EXPOSE 30000 29000
ENTRYPOINT ["kvgate"]
CMD ["--help"]
