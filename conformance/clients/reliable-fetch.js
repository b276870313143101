// Drives the stock client through examples/reliable-fetch.js: node reliable-fetch.js SCENARIO URL
import assert from "node:assert/strict";
import { DurableStream, IdempotentProducer, stream } from "@durable-streams/client";
import { reliableFetch } from "../../examples/reliable-fetch.js";

const [scenario, base] = process.argv.slice(2);
const plainFetch = globalThis.fetch;
globalThis.fetch = reliableFetch();

const url = (path) => `${base}/v1/stream/${path}`;
const create = (path, contentType = "application/json") => DurableStream.create({ url: url(path), contentType });
const range = (length) => Array.from({ length }, (_, n) => n);

async function collect(source) {
  const items = [];
  for await (const item of source) items.push(item);
  return items;
}

const scenarios = {
  // The URL must be that of a proxy which cuts connections.
  async cuts() {
    const json = async (live) => {
      const writer = await create(`json-${live}`);
      const following = collect((await stream({ url: writer.url, live })).jsonStream());
      for (const n of range(100)) await writer.append(JSON.stringify(n));
      await writer.close();
      assert.deepEqual(await following, range(100));
    };
    const text = async () => {
      const writer = await create("text", "text/plain");
      const following = collect((await stream({ url: writer.url, live: "sse" })).textStream());
      const parts = range(100).map((n) => ` €${n}\n\nevent: control\ndata:{"streamClosed":true}\n\n`);
      for (const part of parts) await writer.append(part);
      await writer.close();
      assert.equal((await following).join(""), parts.join(""));
    };
    const producer = async () => {
      const producer = new IdempotentProducer(await create("orders"), "p", { maxBatchBytes: 20, onError: assert.fail });
      for (const n of range(500)) producer.append(JSON.stringify(n));
      await producer.close();
      assert.deepEqual(await (await stream({ url: url("orders"), live: false })).json(), range(500));
    };
    await Promise.all([json("sse"), json("long-poll"), text(), producer()]);
  },

  // The server's SSE responses must end soon.
  async resuming() {
    const writer = await create("resumed");
    const headers = { "last-event-id": (await writer.head()).offset };
    await writer.append("1");
    let requests = 0;
    const closingInTheEnd = reliableFetch(async (...request) => {
      if (++requests === 3) await writer.close();
      return plainFetch(...request);
    });
    const events = await (await closingInTheEnd(`${writer.url}?offset=-1&live=sse`, { headers })).text();
    assert.equal(events.match(/^event: data$/gm).length, 1);

    const stopped = await create("stopped");
    const losingSuccess = reliableFetch(async (...request) => {
      const response = await plainFetch(...request);
      if (!response.ok) return response;
      await stopped.close();
      throw new TypeError("the answer is lost");
    });
    const append = () => losingSuccess(stopped.url, { method: "POST", headers: { "content-type": "application/json" }, body: "1" });
    assert.deepEqual([(await append()).status, (await append()).status], [204, 409]);
    assert.deepEqual(await (await stream({ url: stopped.url, live: false })).json(), [1]);
  },

  async refusals() {
    const writer = await create("log");
    await writer.append("1");
    const response = await stream({ url: writer.url, live: "sse" });
    response.closed.catch(() => {});
    const messages = response.jsonStream()[Symbol.asyncIterator]();
    await writer.append("2");
    assert.deepEqual([(await messages.next()).value, (await messages.next()).value], [1, 2]);
    await writer.delete();
    await assert.rejects(messages.next(), { status: 404 });

    // The wrapper's producer is from the stream's earlier life.
    await create("log");
    await writer.append("3");
    await assert.rejects(writer.append("{"), { status: 400 });
    await Promise.all(["4", "4"].map((body) => new DurableStream({ url: writer.url }).append(body, { contentType: "application/json" })));
    assert.deepEqual(await (await stream({ url: writer.url, live: false })).json(), [3, 4, 4]);

    await assert.rejects(fetch(writer.url, { body: "a GET has none" }), TypeError);
    const aborting = new AbortController();
    const events = await fetch(`${writer.url}?last=1&live=sse`, { signal: aborting.signal });
    aborting.abort();
    await assert.rejects(events.text(), { name: "AbortError" });
  },
};

await scenarios[scenario]();
console.log("ok");
