"""The Python half of connect.rs."""

import gzip
import importlib
import json
import struct
import sys
from pathlib import Path

import grpc
import httpx
from connectrpc.client import ConnectClientSync
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass
from rig import CHECKOUT, SERVER, TOKEN, cairn, cairn_json, eventually, has, new_token, raises, run, same

BEARER = {"authorization": f"Bearer {TOKEN}"}
KINDS = {
    (False, False): "unary",
    (True, False): "client_stream",
    (False, True): "server_stream",
    (True, True): "bidi_stream",
}
LIST_SESSIONS = "/cairn.v1.SessionService/ListSessions"


class Caller:
    """Calls any RPC by its name, with Connect's own client."""

    def __init__(self, methods, codec):
        self.methods, self.client = methods, ConnectClientSync(SERVER, codec=codec)

    def stream(self, name, fields, headers=BEARER, **options):
        method = self.methods[name]
        takes, gives = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        kind = KINDS[method.client_streaming, method.server_streaming]
        info = MethodInfo(
            name=name,
            service_name=method.containing_service.full_name,
            input=takes,
            output=gives,
            idempotency_level=IdempotencyLevel.UNKNOWN,
            stream_type=StreamType[kind.upper()],
        )
        request = ParseDict(fields, takes())
        request = iter([request]) if method.client_streaming else request
        replies = getattr(self.client, f"execute_{kind}")(request=request, method=info, headers=headers, **options)
        return replies if method.server_streaming else [replies]

    def outcome(self, name, headers):
        try:
            list(self.stream(name, {}, headers))
        except ConnectError as error:
            return error.code.name, error.message
        return "OK", ""


def grpc_outcome(channel, method, headers):
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    try:
        list(call(iter([b""]), metadata=list(headers.items())))
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


def own_client():
    protos = CHECKOUT / "proto"
    run(sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", "--python_out=.", *protos.glob("cairn/v1/*.proto"))
    importlib.invalidate_caches()
    files = [importlib.import_module(f"cairn.v1.{it.stem}").DESCRIPTOR for it in Path().glob("cairn/v1/*_pb2.py")]
    methods = {it.name: it for file in files for service in file.services_by_name.values() for it in service.methods}
    assert len(methods) > 50
    channel = grpc.insecure_channel(SERVER.removeprefix("http://"))
    reader = {"authorization": f"Bearer {new_token('ann', 'read-only')}"}
    for session, codec in [("json", google_protobuf_json_codec()), ("binary", google_protobuf_binary_codec())]:
        caller = Caller(methods, codec)
        for headers in [{}, reader, BEARER]:
            for name, method in methods.items():
                same((name, caller.outcome(name, headers)), (name, grpc_outcome(channel, method, headers)))

        script = "echo café; head -c 3000000 /dev/zero | tr '\\0' x >large"
        replies = list(
            caller.stream("StreamRun", {"submission": {"agent": "shell", "session": session, "prompt": script}})
        )
        same([reply.event.sequence for reply in replies[1:]], list(range(1, len(replies))))
        same(replies[-1].event.end.answer, "café\n")
        pieces = caller.stream("ReadFile", {"checkpoint": session, "path": "bGFyZ2U="})
        assert b"".join(piece.data for piece in pieces) == b"x" * 3_000_000

        # Events come while the turn runs, and a deadline ends the call but not the run.
        submission = {"runId": session, "session": session, "prompt": "echo early; sleep 600"}
        next(it for it in caller.stream("StreamRun", {"submission": submission}) if it.event.text.delta == "early\n")
        with raises(ConnectError, code=Code.DEADLINE_EXCEEDED):
            list(caller.stream("WatchRun", {"name": session}, timeout_ms=300))
        same(cairn_json("show", session)[0]["state"], "RUN_STATE_RUNNING")
        cairn("cancel", session)

        for name in ["GetRun", "WatchRun"]:
            with raises(ConnectError, code=Code.NOT_FOUND) as caught:
                list(caller.stream(name, {"name": "absent"}))
            [detail] = caught[0].details
            same(detail.type_name, "google.rpc.ErrorInfo")
            assert b"run_not_found" in detail.message_bytes


def envelope(message):
    return struct.pack(">BI", 0, len(message)) + message


def curl_and_bad_requests():
    cairn("run", "--agent", "shell", "--session", "app", "true")
    curl = ["curl", "-s", "-w", "\n%{http_code}", "-H", "content-type: application/json", "-d", "{}"]
    for version in ["--http1.1", "--http2-prior-knowledge"]:
        body, status = run(*curl, version, "-H", f"authorization: Bearer {TOKEN}", SERVER + LIST_SESSIONS).split("\n")
        same((status, json.loads(body)["sessions"][0]["name"]), ("200", "sessions/app"))
        body, status = run(*curl, version, SERVER + LIST_SESSIONS).split("\n")
        same((status, json.loads(body)["details"][0]["debug"]["reason"]), ("401", "unauthenticated"))

    http = httpx.Client(base_url=SERVER, headers={**BEARER, "content-type": "application/json"}, timeout=120)
    create, zipped = "/cairn.v1.RunService/CreateRun", {"content-encoding": "gzip"}
    for path, body, headers, status, words in [
        (LIST_SESSIONS, b'\xef\xbb\xbf{\r\n"page_size": "1"}\r\n', {}, 200, "sessions/app"),
        (LIST_SESSIONS, b"{}", {"content-type": "application/json; charset=utf-8"}, 200, "sessions/app"),
        (LIST_SESSIONS, gzip.compress(b"{}"), zipped, 200, "sessions/app"),
        (LIST_SESSIONS, b"{}", zipped, 400, "not gzip"),
        (LIST_SESSIONS, b"{}", {"content-encoding": "br"}, 501, "with gzip"),
        (LIST_SESSIONS, b"", {}, 400, "no ListSessionsRequest"),
        (LIST_SESSIONS, b"{} {}", {}, 400, "trailing"),
        (LIST_SESSIONS, b'{"pagesize": 1}', {}, 400, "pagesize"),
        (LIST_SESSIONS, b"[" * 100_000, {}, 400, "no ListSessionsRequest"),
        (LIST_SESSIONS, b"{}", {"content-type": "application/x-www-form-urlencoded"}, 415, "application/json"),
        (LIST_SESSIONS, b"{}", {"connect-timeout-ms": "soon"}, 400, "whole number"),
        ("/cairn.v1.SessionService/Absent", b"{}", {}, 404, "no such RPC"),
        ("/cairn.v1.RunService/WatchRun", b"{}", {}, 415, "application/connect+json"),
        ("/cairn.v1.RunService/GetRun", b'{"name": "absent"}', {}, 404, "run_not_found"),
        (create, json.dumps({"submission": {"prompt": "x" * (2 << 20)}}), {}, 400, "prompt_too_large"),
        (create, json.dumps({"submission": {"attachments": [{}] * 300_000}}), {}, 400, "more than 262144 elements"),
        (create, gzip.compress(b" " * (64 << 20)), zipped, 400, "at most 16 MiB"),
        (create, b" " * ((16 << 20) + 1), {}, 400, "at most 16 MiB"),
    ]:
        reply = http.post(path, content=body, headers=headers)
        same((words, reply.status_code), (words, status))
        has(reply.text, words)
    same(http.get(LIST_SESSIONS).status_code, 405)

    watch, streamed = "/cairn.v1.RunService/WatchRun", {"content-type": "application/connect+json"}
    has(http.post(watch, content=b'{"name": "long"}', headers=streamed).text, "its length in four bytes")
    cairn("run", "--detach", "--session", "app", "--id", "long", "sleep 600")
    request = {"content": envelope(b'{"name": "long"}'), "headers": streamed}
    has(http.post(watch, **{**request, "headers": {**streamed, "connect-timeout-ms": "200"}}).text, "deadline_exceeded")

    # Streams count against the same quota as gRPC's calls, until their client hangs up.
    watchers = [http.send(http.build_request("POST", watch, **request), stream=True) for _ in range(4)]
    refusal = http.post(LIST_SESSIONS, content=b"{}")
    same((refusal.status_code, refusal.headers["cairn-reason"]), (503, "server_busy"))
    cairn("sessions", code=1)
    watchers.pop().close()
    eventually(lambda: http.post(LIST_SESSIONS, content=b"{}").is_success)


def sign_ins(other_replica):
    def call(name, headers, server=SERVER):
        return httpx.post(f"{server}/cairn.v1.SignInService/{name}", json={}, headers={"host": "localhost", **headers})

    def sign_in(secret, **headers):
        reply = call("SignIn", {"authorization": f"Bearer {secret}", **headers}, other_replica).raise_for_status()
        cookie, attributes = reply.headers["set-cookie"].split(";", 1)
        has(attributes, "HttpOnly", "SameSite=Strict")
        same("Secure" in attributes, "origin" in headers)
        return {"cookie": cookie, "cairn-page-key": reply.json()["pageKey"]}

    token = new_token("ann")
    code = cairn("console", token=token).strip().removeprefix(f"{SERVER}/#code=")
    same(call("GetCaller", {"authorization": f"Bearer {code}"}).status_code, 401)
    first, second = sign_in(code), sign_in(token, origin="https://localhost")
    has(call("SignIn", {"authorization": f"Bearer {code}"}).text, "has been used")
    same(call("GetCaller", first).json(), {"owner": "ann", "role": "ROLE_USER"})
    for headers, status in [
        ({"cookie": first["cookie"]}, 401),
        ({"cairn-page-key": first["cairn-page-key"]}, 401),
        ({**first, "cookie": second["cookie"]}, 401),
        ({**first, "sec-fetch-site": "same-site"}, 403),
        ({**first, "sec-fetch-site": "cross-site"}, 403),
        ({**first, "host": "rebound.example.org"}, 403),
        ({**first, "host": "Cairn.example.org", "sec-fetch-site": "same-origin"}, 200),
    ]:
        same((headers, call("GetCaller", headers).status_code), (headers, status))
    for name in ["CreateSignInCode", "SignIn"]:
        same(call(name, first).status_code, 403)
    has(httpx.get(SERVER, headers={"host": "rebound.example.org"}).text, "add it to console.hosts")
    same([record["author"] for record in cairn_json("audit", "--action", "token.sign_in")], ["ann", "ann"])

    has(call("SignOut", first, other_replica).headers["set-cookie"], "Max-Age=0")
    same([call("GetCaller", it).status_code for it in (first, second)], [401, 200])
    unused = cairn("console", token=token).strip().partition("=")[2]
    cairn("token", "revoke", cairn_json("token", "list")[0]["name"])
    same(call("GetCaller", second).status_code, 401)
    same(call("SignIn", {"authorization": f"Bearer {unused}"}).status_code, 401)
