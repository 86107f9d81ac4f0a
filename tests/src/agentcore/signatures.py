"""Prints signatures.json: requests that botocore signed, to which the emulator's checker is held.

Needs `pip install botocore`. It sends nothing.
"""

import importlib
import json
from urllib.parse import quote

auth = importlib.import_module("botocore.auth")
awsrequest = importlib.import_module("botocore.awsrequest")
credentials = importlib.import_module("botocore.credentials")

HOST = "bedrock-agentcore.us-east-1.amazonaws.com"
ARN = "arn:aws:bedrock-agentcore:us-east-1:123456789012:runtime/cairn-0123456789"
SESSION = "cairn-0123456789abcdef0123456789abcdef"


def signed(method: str, operation: str, body: str, token: str | None) -> dict[str, object]:
    target = f"/runtimes/{quote(ARN, safe='')}/{operation}"
    headers = {
        "Host": HOST,
        "Accept": "application/json,   text/plain",
        "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id": SESSION,
    }
    request = awsrequest.AWSRequest(method, f"https://{HOST}{target}", headers, body.encode())
    keys = credentials.Credentials("dummykey", "dummysecret", token)
    auth.SigV4Auth(keys, "bedrock-agentcore", "us-east-1").add_auth(request)
    return {"method": method, "target": target, "headers": dict(request.headers), "body": body}


requests = [
    signed("POST", "invocations?qualifier=DEFAULT&accountId=123456789012", '{"cairn":"0801"}', None),
    signed("POST", "stopruntimesession?qualifier=a%20b%2Fc", '{"clientToken":"once"}', None),
    signed("GET", "ws?qualifier=DEFAULT", "", None),
    signed("GET", "ws", "", "dummy/token+="),
]
print(json.dumps(requests, indent=2))
