"""Finds the server and the token, as the `cairn` command does."""

import ipaddress
import os
import socket
import ssl
import tomllib
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from .errors import InvalidArgumentError, UnauthenticatedError

KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]


@dataclass
class Settings:
    url: httpx.URL
    headers: dict[str, str] = field(repr=False)
    tls: ssl.SSLContext


def find(server: str | None, token: str | None, owner: str | None) -> Settings:
    server, token = server or os.environ.get("CAIRN_SERVER"), token or os.environ.get("CAIRN_TOKEN")
    url = parse(server or local_server()[0])
    token = (token or local_token(url)).strip()
    if not (token.isascii() and token.isprintable()):
        raise UnauthenticatedError("a token is one line of plain characters; check CAIRN_TOKEN", "unauthenticated")
    headers = {"authorization": f"Bearer {token}"}
    if owner := owner or os.environ.get("CAIRN_OWNER"):
        headers["cairn-owner"] = owner
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if url.scheme == "https":
        tls = ssl.create_default_context(cafile=os.environ.get("CAIRN_CA_CERT") or None)
        if certificate := os.environ.get("CAIRN_CLIENT_CERT"):
            tls.load_cert_chain(certificate, os.environ.get("CAIRN_CLIENT_KEY"))
    return Settings(url, headers, tls)


def parse(server: str) -> httpx.URL:
    invalid = InvalidArgumentError("the server must be http://HOST:PORT or https://HOST:PORT", "invalid_argument")
    try:
        url = httpx.URL(server.strip() if "://" in server else f"http://{server.strip()}")
    except httpx.InvalidURL:
        raise invalid from None
    if url.scheme not in ("http", "https") or url.path != "/" or url.userinfo:
        raise invalid
    return url


def local_server() -> tuple[str, Path]:
    """Where `cairn serve` would listen on this machine, and where it would keep its administrator's token."""
    file = os.environ.get("CAIRN_CONFIG")
    config = tomllib.loads(Path(file).read_text(encoding="utf-8-sig")) if file else {}
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "cairn"
    if file and "data_dir" in config:
        folder = Path(file).parent / Path(config["data_dir"]).expanduser()
    host, _, port = config.get("listen", "127.0.0.1:7411").rpartition(":")
    host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    return f"{'https' if 'tls' in config else 'http'}://{host}:{port}", folder / "token"


def local_token(url: httpx.URL) -> str:
    if not is_loopback(url.host):
        raise UnauthenticatedError(f"the local token is not sent to {url.host}; set CAIRN_TOKEN", "unauthenticated")
    file = local_server()[1]
    try:
        return file.read_text()
    except OSError as error:
        raise UnauthenticatedError(
            f"cannot read {file}: {error.strerror}; set CAIRN_TOKEN", "unauthenticated"
        ) from None


def proxy_for(url: httpx.URL) -> str | None:
    """As HTTPS_PROXY and NO_PROXY say, which are not meant for loopback."""
    is_direct = is_loopback(url.host) or urllib.request.proxy_bypass(url.host)
    return None if is_direct else urllib.request.getproxies().get(url.scheme)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
