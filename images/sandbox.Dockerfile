# The sandbox image. The supervisor comes last and alone, so that a new one costs seconds.
ARG BASE
FROM ${BASE}
COPY cairn-supervisor /usr/local/bin/
