"""Runs Schemathesis against a node's own description: python openapi.py URL KEY [OPTION...]

The node must be one to throw away, with --api-key KEY, --allow-loopback-webhooks and short live reads.
Options go to `schemathesis run`, and override the ones below: try `--seed 7 --max-examples 300`.
"""

import json
import os
import sys
import tempfile
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from queue import Queue
from threading import Thread
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
import requests
import schemathesis
from schemathesis import Case, CheckContext, HookContext, Response
from schemathesis.cli import schemathesis as command_line

URL, KEY, *OPTIONS = sys.argv[1:]
SUBSCRIPTIONS = "__ds/subscriptions"
# The names in the description's examples, which most generated requests use.
STREAM, SUBSCRIPTION = "orders/1", "billing"
PULL = {"type": "pull-wake", "wake_stream": "wakes"}
CONFIG = """
seed = 1
max-redirects = 0
request-timeout = 30
suppress-health-check = ["all"]
warnings = false
cache.enabled = false
generation = { max-examples = 5, database = "none", with-security-parameters = false }

[checks]
enabled = false
not_a_server_error.enabled = true
status_code_conformance.enabled = true
content_type_conformance.enabled = true
response_headers_conformance.enabled = true
response_schema_conformance.enabled = true
protocol_headers_are_described.enabled = true

# Offsets and ids differ from run to run, so no request is made from an earlier response.
[phases]
examples.extra-data-sources.responses = false
coverage = { extra-data-sources.responses = false, unexpected-methods = [] }
fuzzing = { extra-data-sources.responses = false, error-feedback.enabled = false }
stateful.enabled = false
"""

Json = dict[str, Any]
AnyCase = Case[Any]
session = requests.Session()
session.trust_env = False
session.headers["Authorization"] = f"Bearer {KEY}"
description: Json = session.get(f"{URL}/openapi.json").json()
deliveries: defaultdict[str, Queue[Json]] = defaultdict(Queue)
statuses: defaultdict[str, set[int]] = defaultdict(set)
numbers = count()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        delivery = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(204)
        self.end_headers()
        deliveries[delivery["subscription_id"]].put(delivery)

    def log_message(self, *_: object) -> None:
        """Keeps requests out of the report."""


receiver = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
WEBHOOK: Json = {"url": f"http://127.0.0.1:{receiver.server_port}/"}


def send(method: str, path: str, body: Any) -> requests.Response:
    response = session.request(method, f"{URL}/v1/stream/{path}", json=body)
    response.raise_for_status()
    return response


def new_stream() -> str:
    path = f"stream-{next(numbers)}"
    send("PUT", path, [{"total": 1}])
    return path


def new_subscription(terms: Json) -> str:
    """Gives the id of a subscription with work pending."""
    name = f"subscription-{next(numbers)}"
    terms = {**terms, "streams": [name], "lease_ttl_ms": 600_000}
    send("PUT", f"{SUBSCRIPTIONS}/{name}", terms)
    send("PUT", name, [1])
    return name


def new_wake(operation: str) -> tuple[str, Json, str]:
    """Gives a subscription's id, its current wake, and the wake's token."""
    if operation != "callBack":
        name = new_subscription(PULL)
        wake = send("POST", f"{SUBSCRIPTIONS}/{name}/claim", {"worker": "w"}).json()
        return name, wake, wake["token"]
    name = new_subscription({"type": "webhook", "webhook": WEBHOOK})
    wake = deliveries[name].get(timeout=30)
    schema = {"$ref": "#/components/schemas/Delivery", **description}
    jsonschema_rs.validate(schema, wake)
    return name, wake, wake["callback_token"]


def refuse_unknown_fields(schema: object) -> None:
    if isinstance(schema, dict):
        for part in schema.values():
            refuse_unknown_fields(part)
        if "properties" in schema:
            schema["additionalProperties"] = False


@schemathesis.hook
def before_load_schema(context: HookContext, raw_schema: Json) -> None:
    """Clients must allow for new fields, but this test must notice them."""
    for name, schema in raw_schema["components"]["schemas"].items():
        if name not in ("Definition", "Progress"):
            refuse_unknown_fields(schema)


def confine_webhook(case: AnyCase) -> None:
    """The node must never be given a generated URL to call."""
    if isinstance(case.body, dict):
        if "webhook" in case.body:
            case.body = {**case.body, "webhook": WEBHOOK}
    # The node also reads an array as a definition, and raw bytes may hold one.
    elif isinstance(case.body, (list, str, bytes)):
        case.body = []


def aim_at_fresh_target(case: AnyCase, operation: str) -> None:
    """Gives a write its own stream or subscription, or the first close or delete would spoil the rest."""
    names = case.path_parameters
    if names.get("id") == SUBSCRIPTION:
        # Pairs of PUTs share a name, so that some are repeats or conflicts.
        if operation == "createSubscription":
            names["id"] = f"created-{next(numbers) // 2}"
        elif operation in ("claimWake", "deleteSubscription"):
            names["id"] = new_subscription(PULL)
        elif operation in ("acknowledge", "callBack", "releaseWake"):
            names["id"], wake, token = new_wake(operation)
            case.headers["Authorization"] = f"Bearer {token}"
            if isinstance(case.body, dict):
                proof = {"wake_id", "generation"} & case.body.keys()
                case.body = case.body | {name: wake[name] for name in proof}
    elif unquote(str(names.get("path"))) == STREAM:
        if operation == "createStream":
            names["path"] = f"created-{next(numbers) // 2}"
        elif operation in ("appendToStream", "deleteStream"):
            names["path"] = new_stream()


@schemathesis.hook
def before_call(context: HookContext, case: AnyCase, kwargs: Json) -> None:
    operation = case.operation.definition.raw["operationId"]
    if case.method.upper() == "PUT" and "__ds" in f"{case.path}{case.path_parameters}":
        confine_webhook(case)
    # A batch that is just ahead of its turn would wait two seconds for those before it.
    if str(case.headers.get("Producer-Seq")) in map(str, range(1, 17)):
        case.headers["Producer-Seq"] = "100"
    case.headers["Authorization"] = f"Bearer {KEY}"
    aim_at_fresh_target(case, operation)


@schemathesis.check
def protocol_headers_are_described(
    context: CheckContext, response: Response, case: AnyCase
) -> None:
    statuses[case.operation.definition.raw["operationId"]].add(response.status_code)
    described = case.operation.responses.find_by_status_code(response.status_code)
    known = {name.lower() for name, _ in described.headers.items()} if described else ()
    for name in response.headers:
        if name.startswith(("stream-", "producer-", "idempotent-")):
            assert name in known, f"{name} is not described for {response.status_code}"


def check_rare_answers() -> None:
    """Generated requests seldom get these answers, since each needs a stream in a certain state."""
    schema = schemathesis.openapi.from_url(f"{URL}/openapi.json")

    def expect(
        status: int, method: str, headers: Json, path: str = "rare", **query: object
    ) -> Response:
        data: Json = {"body": [1], "media_type": "application/json"}
        case = schema["/v1/stream/{path}"][method].Case(
            path_parameters={"path": path},
            headers=headers,
            query=query,
            **(data if method in ("PUT", "POST") else {}),
        )
        response = case.call_and_validate()
        assert response.status_code == status, (case, response.content)
        return response

    def producer(epoch: int, seq: int) -> Json:
        return {
            "Producer-Id": "p",
            "Producer-Epoch": f"{epoch}",
            "Producer-Seq": f"{seq}",
        }

    created = expect(201, "PUT", {"Stream-TTL": "600", "Stream-Idle-Close": "600"})
    [offset] = created.headers["stream-next-offset"]
    expect(200, "POST", producer(1, 0) | {"Idempotency-Key": "k"})
    expect(403, "POST", producer(0, 0))
    expect(409, "POST", producer(1, 100))
    expect(412, "POST", {"If-Match": offset})
    expect(200, "GET", {}, offset="-1", live="sse", encoding="base64")
    expect(200, "GET", {}, offset="-1", live="long-poll")
    expect(204, "GET", {}, offset="now", live="long-poll")
    expect(304, "GET", {"If-None-Match": "*"}, times=1)
    expect(204, "POST", {"Stream-Trim-Before": "now"})
    expect(410, "GET", {}, offset=offset)
    expect(200, "GET", {}, offset="-1")
    expect(204, "POST", {"Stream-Closed": "true", "Stream-Close-Reason": "done"})
    expect(409, "POST", producer(1, 100))
    expect(200, "HEAD", {"Producer-Id": "p"})
    expect(204, "GET", {"Last-Event-ID": "now"}, live="sse")
    expect(201, "PUT", {"Stream-Forked-From": "/v1/stream/rare"}, path="fork")
    expect(200, "HEAD", {}, path="fork")
    expect(412, "DELETE", {"Stream-If-Id": "0"})
    expect(204, "DELETE", {})
    expect(410, "POST", {})


def main() -> None:
    Thread(target=receiver.serve_forever, daemon=True).start()
    send("PUT", "wakes", [])
    send("PUT", f"{SUBSCRIPTIONS}/{SUBSCRIPTION}", {**PULL, "pattern": "orders/*"})
    send("PUT", STREAM, [{"total": total} for total in range(100)])

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        with open("schemathesis.toml", "w") as config:
            config.write(CONFIG)
        check_rare_answers()
        try:
            command_line(["run", f"{URL}/openapi.json", *OPTIONS])
        except SystemExit as end:
            if end.code:
                raise

    # A run that skipped an operation, or saw only refusals, would have checked little.
    described = {
        operation["operationId"]
        for path in description["paths"].values()
        for operation in path.values()
        if "operationId" in operation
    }
    assert statuses.keys() == described, described - statuses.keys()
    for operation, seen in statuses.items():
        print(operation, *sorted(seen))
        assert min(seen) < 400, f"{operation} never succeeded"


main()
