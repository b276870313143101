// Drives the stock JavaScript client: node stock.js SCENARIO WRITE_URL READ_URL
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { DurableStream, IdempotentProducer, stream } from "@durable-streams/client";

const [scenario, writeBase, readBase] = process.argv.slice(2);

const create = (path, contentType) => DurableStream.create({ url: `${writeBase}/v1/stream/${path}`, contentType });
const read = (path, options) => stream({ url: `${readBase}/v1/stream/${path}`, offset: "-1", ...options });
const range = (length) => Array.from({ length }, (_, n) => n);

async function collect(source) {
  const items = [];
  for await (const item of source) items.push(item);
  return items;
}

const formats = {
  "application/json": {
    parts: range(20).map((n) => JSON.stringify({ n, text: "é\n€" })),
    follow: (response) => collect(response.jsonStream()),
    whole: (parts) => parts.map((part) => JSON.parse(part)),
  },
  "text/plain": {
    parts: ["Hello", " world", "\n\n", "  indented\n", "€ and 🌊"],
    follow: async (response) => (await collect(response.textStream())).join(""),
    whole: (parts) => parts.join(""),
  },
  "application/octet-stream": {
    parts: [Uint8Array.from(range(256)), Uint8Array.of(13, 10, 0), Uint8Array.of(255)],
    follow: async (response) => Buffer.concat(await collect(response.bodyStream())),
    whole: (parts) => Buffer.concat(parts),
  },
};

const scenarios = {
  async follow() {
    for (const [contentType, { parts, follow, whole }] of Object.entries(formats)) {
      const writer = await create(contentType, contentType);
      await writer.append(parts[0]);
      const readers = [];
      for (const live of ["long-poll", "sse"]) readers.push(follow(await read(contentType, { live })));
      for (const part of parts.slice(1)) await writer.append(part);
      await writer.close();
      readers.push(follow(await read(contentType, { live: false })));
      for (const seen of await Promise.all(readers)) assert.deepEqual(seen, whole(parts));
    }
  },

  // Small batches, five in flight, overtake each other on the way to different nodes.
  async producer() {
    const errors = [];
    const producer = new IdempotentProducer(await create("orders", "application/json"), "orders-1", {
      maxBatchBytes: 100,
      onError: (error) => errors.push(error),
    });
    const following = collect((await read("orders", { live: "sse" })).jsonStream());
    const messages = range(10_000);
    for (const n of messages) {
      producer.append(JSON.stringify(n));
      // Each new epoch starts with five batches at once, of which only seq 0 may come first.
      if (n % 500 === 499) await producer.restart();
    }
    await producer.close();
    assert.deepEqual(errors, []);
    assert.deepEqual(await following, messages);
  },

  // The server must be set to end SSE responses quickly.
  async recycling() {
    const writer = await create("ticks", "application/json");
    let connections = 0;
    const response = await read("ticks", {
      live: "sse",
      sseResilience: { minConnectionDuration: 0 },
      fetch(url, init) {
        if (String(url).includes("live=sse")) connections++;
        return fetch(url, init);
      },
    });
    const following = collect(response.jsonStream());
    let sent = 0;
    while (connections < 4) {
      assert.ok(sent < 3000, "the server never ends an SSE response");
      await writer.append(JSON.stringify(sent++));
      await sleep(10);
    }
    await writer.close();
    assert.deepEqual(await following, range(sent));
  },

  // json() overflows its stack on a page of much more than 100,000 messages.
  async page() {
    const messages = range(250_000);
    await (await create("many", "application/json")).append("0");
    const headers = { "content-type": "application/json" };
    const body = JSON.stringify(messages.slice(1));
    assert.equal((await fetch(`${writeBase}/v1/stream/many`, { method: "POST", headers, body })).status, 204);
    const page = await (await read("many", { live: false })).json();
    assert.deepEqual(page, messages.slice(0, 100_000));
  },
};

await scenarios[scenario]();
console.log("ok");
