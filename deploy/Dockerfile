# From the repository's root:
#   docker build --platform linux/amd64 -f deploy/Dockerfile -t pushweir .

# The same Debian release as the final image, so that the C libraries match.
FROM rust:1.100-trixie AS toolchain
RUN cargo install --locked --version '^0.1' cargo-chef
WORKDIR /build

FROM toolchain AS recipe
COPY . .
RUN cargo chef prepare --recipe-path recipe.json

# The recipe changes only with the manifest, the lock file and the list of
# targets, so the layer of compiled dependencies outlives edits to the source.
FROM toolchain AS build
COPY --from=recipe /build/recipe.json .
RUN cargo chef cook --release --locked --all-features --recipe-path recipe.json
COPY . .
RUN cargo build --release --locked --all-features

# glibc, CA certificates, and the OpenSSL and zlib that Kafka's library links; no shell.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /build/target/release/pushweir /usr/local/bin/pushweir
# By number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["/usr/local/bin/pushweir"]
CMD ["serve"]
