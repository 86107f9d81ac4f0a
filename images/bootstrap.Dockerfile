# Imports what bootstrap.sh made. Older daemons' `docker import` would label it with the host's platform.
FROM scratch
ADD base.tar /
