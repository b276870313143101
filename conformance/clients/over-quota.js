// The stock producer must give up at a quota, also one that claims epochs by itself: node over-quota.js STREAM_URL
import assert from "node:assert/strict";
import { DurableStream, IdempotentProducer } from "@durable-streams/client";

let requests = 0;
const errors = [];
const producer = new IdempotentProducer(new DurableStream({ url: process.argv[2], contentType: "text/plain" }), "js", {
  autoClaim: true,
  fetch: (target, init) => (requests++, fetch(target, init)),
  onError: (error) => errors.push(error),
});
producer.append("x");
await producer.flush();
assert.deepEqual([requests, errors.length, producer.epoch], [1, 1, 0]);
console.log(errors[0].status);
