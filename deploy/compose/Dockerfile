# The coordinator. The build context is the folder that holds the `cairn` binary.
# This base has the CA certificates, and needs a glibc no older than the one that cairn was built with.
ARG BASE=buildpack-deps:trixie-curl
FROM ${BASE}
COPY cairn /usr/local/bin/
ENTRYPOINT ["cairn"]
CMD ["serve", "--config", "/etc/cairn/cairn.toml"]
