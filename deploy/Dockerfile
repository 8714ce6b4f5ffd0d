# From the repository's root: docker build -f deploy/Dockerfile -t foreread:0.1.0 .
ARG BASE=docker.io/library/debian:bookworm-slim

FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --locked --release && install -D --strip target/release/foreread /out/foreread

# With CAP_SYS_ADMIN foreread mounts by itself, so the image needs no fuse3.
FROM ${BASE}
COPY --from=build /out/foreread /usr/local/bin/foreread
ENTRYPOINT ["/usr/local/bin/foreread"]
CMD ["--help"]
