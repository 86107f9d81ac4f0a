# The default base, where Debian's image can be pulled. Elsewhere bootstrap.sh makes the same thing.
ARG BASE
FROM ${BASE}
COPY packages.txt /tmp/
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive xargs apt-get install --yes --no-install-recommends </tmp/packages.txt \
 && rm -rf /var/lib/apt/lists/* /tmp/packages.txt
