// Ephemeral messages with the stock JavaScript client: node ephemeral.js SCENARIO WRITE_URL READ_URL
import assert from "node:assert/strict";
import { DurableStream, stream } from "@durable-streams/client";

const [scenario, writeBase, readBase] = process.argv.slice(2);
const MAX_APPEND_BYTES = 16 << 20;

async function collect(source) {
  const items = [];
  for await (const item of source) items.push(item);
  return items;
}

// Appends each [mode, body], and returns what a reader in each of the three modes saw.
async function writeAndFollow(path, contentType, appends, follow) {
  const url = `${writeBase}/v1/stream/${path}`;
  const read = (live) => stream({ url: `${readBase}/v1/stream/${path}`, offset: "-1", live });
  const durable = await DurableStream.create({ url, contentType });
  const ephemeral = new DurableStream({ url, contentType, headers: { "Stream-Durability": "ephemeral" } });
  const readers = [follow(await read("long-poll")), follow(await read("sse"))];
  for (const [mode, body] of appends) await (mode === "durable" ? durable : ephemeral).append(body);
  await durable.close();
  return Promise.all([...readers, follow(await read(false))]);
}

const messages = (response) => collect(response.jsonStream());
const bytes = async (response) => Buffer.concat(await collect(response.bodyStream()));

const scenarios = {
  async mixed() {
    const sent = Array.from({ length: 20 }, (_, n) => ({ n, mode: n % 3 ? "ephemeral" : "durable" }));
    const appends = sent.map((message) => [message.mode, JSON.stringify(message)]);
    for (const seen of await writeAndFollow("chat", "application/json", appends, messages)) {
      assert.deepEqual(seen, sent);
    }
  },

  // A reader that is not live makes one request, so the append must come in one page.
  async large() {
    const text = Buffer.alloc(MAX_APPEND_BYTES, "a prime length...");
    for (const seen of await writeAndFollow("text", "text/plain", [["ephemeral", text]], bytes)) {
      assert.ok(text.equals(seen), `${seen.length} bytes of ${text.length}`);
    }
    // The client adds brackets to the quotes.
    const message = "x".repeat(MAX_APPEND_BYTES - 4);
    const appends = [["ephemeral", JSON.stringify(message)]];
    for (const seen of await writeAndFollow("json", "application/json", appends, messages)) {
      assert.ok(seen.length === 1 && seen[0] === message, `${seen.length} messages`);
    }
  },
};

await scenarios[scenario]();
console.log("ok");
