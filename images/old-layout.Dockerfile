# A sandbox image whose supervisor is too old for layers.
ARG BASE
FROM ${BASE}
LABEL cairn.layout=1
