"""What the Python halves of these tests share. mod.rs starts them."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

SERVER = os.environ["CAIRN_SERVER"]
TOKEN = os.environ["CAIRN_TOKEN"]
CHECKOUT = Path(__file__).resolve().parents[3]
WAIT_SECONDS = 120
GATE = "timeout 600 sh -c 'until [ -e /tmp/gate ]; do sleep 0.1; done; rm /tmp/gate'"
"""A shell command that waits until the Rust half opens the gate."""


def cue(name):
    """Lets the Rust half do something, and waits until it has."""
    print(name, flush=True)
    assert sys.stdin.readline()


def run(*command, code=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * WAIT_SECONDS, **{"input": "", **options})
    assert done.returncode == code, done
    return done.stdout


def cairn(*arguments, token=TOKEN, **options):
    return run("cairn", *arguments, env={**os.environ, "CAIRN_TOKEN": token}, **options)


def cairn_json(*arguments):
    return [json.loads(line) for line in cairn(*arguments, "--json").splitlines()]


def new_token(owner, role="user"):
    return cairn("token", "create", "--owner", owner, "--role", role).strip()


def eventually(probe):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (found := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return found


def same(found, expected):
    assert found == expected, f"{found!r} is not {expected!r}"


def has(text, *parts):
    for part in parts:
        assert part in text, f"no {part!r} in {text!r:.3000}"


@contextmanager
def raises(kind, **fields):
    """Yields a list, which then holds the error."""
    caught = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
        same({name: getattr(error, name) for name in fields}, fields)
    assert caught, f"no {kind.__name__} was raised"
