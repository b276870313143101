// The stock producer and both live readers, busy until SIGUSR2: node busy.js STREAM_URL
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { DurableStream, IdempotentProducer, stream } from "@durable-streams/client";

const url = process.argv[2];
let stopping = false;
process.on("SIGUSR2", () => (stopping = true));

// Readers retry by themselves, which would hide a failed request.
const errors = [];
async function watchedFetch(target, init) {
  const response = await fetch(target, init).catch((error) => {
    errors.push(error);
    throw error;
  });
  if (response.status >= 500) errors.push(`${response.status} for ${target}`);
  return response;
}

async function follow(live) {
  const options = { url, offset: "-1", live, fetch: watchedFetch, sseResilience: { minConnectionDuration: 0 } };
  const seen = [];
  for await (const message of (await stream(options)).jsonStream()) seen.push(message);
  return seen;
}

const readers = Promise.all(["sse", "long-poll"].map(follow));
const producer = new IdempotentProducer(new DurableStream({ url, contentType: "application/json" }), "orders", {
  maxBatchBytes: 40,
  onError: (error) => errors.push(error),
});

const sent = [];
while (!stopping) {
  // Five batches at once, which overtake each other.
  for (let n = 0; n < 50; n++) producer.append(JSON.stringify(sent.push(sent.length) - 1));
  await producer.flush();
  assert.deepEqual(errors, []);
  await sleep(2);
}
await producer.close();
for (const seen of await readers) assert.deepEqual(seen, sent);
assert.deepEqual(errors, []);
