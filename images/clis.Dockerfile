# A base with all that changes rarely: the layout, Claude Code and Codex. fetch-clis.sh makes clis.tar.
ARG BASE
FROM ${BASE}
USER 0
COPY layout.sh /opt/cairn/
RUN ["/bin/sh", "/opt/cairn/layout.sh"]
ADD clis.tar /opt/cairn/
LABEL cairn.layout=2
ENV HOME=/home/agent
WORKDIR /workspace
# AgentCore wants a numeric user, and starts the default command. The Docker provider sets its own.
USER 1000:1000
HEALTHCHECK NONE
ENTRYPOINT []
CMD ["/usr/local/bin/cairn-supervisor", "agentcore"]
