// examples/reliable-fetch.js with Tailwater's extensions. The server's SSE responses must end soon:
// node reliable-fetch-extensions.js URL
import assert from "node:assert/strict";
import { reliableFetch } from "../../examples/reliable-fetch.js";

const headers = { "content-type": "application/json" };
const url = (path) => `${process.argv[2]}/v1/stream/${path}`;

// With producer headers added, the repeat would be a conflict.
await fetch(url("keyed"), { method: "PUT", headers });
const keyed = () => reliableFetch()(url("keyed"), { method: "POST", headers: { ...headers, "idempotency-key": "k" }, body: "1" });
assert.ok((await keyed()).ok);
assert.equal((await keyed()).headers.get("idempotent-replayed"), "true");
assert.deepEqual(await (await fetch(url("keyed"))).json(), [1]);

for (const [index, start] of ["from-message=0", "since=2020-01-01T00:00:00Z"].entries()) {
  const stream = url(`resumed-${index}`);
  await fetch(stream, { method: "PUT", headers, body: "1" });
  let requests = 0;
  const closingInTheEnd = reliableFetch(async (...request) => {
    if (++requests === 2) await fetch(stream, { method: "POST", headers: { ...headers, "stream-closed": "true" }, body: "2" });
    return fetch(...request);
  });
  const events = await (await closingInTheEnd(`${stream}?${start}&live=sse`)).text();
  assert.deepEqual(events.match(/\[\d\]/g), ["[1]", "[2]"]);
}
console.log("all passed");
