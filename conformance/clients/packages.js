// Drives the packages that are built on the protocol: node packages.js SCENARIO URL
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { DurableStream, stream } from "@durable-streams/client";
import { createStateSchema, MaterializedState } from "@durable-streams/state";
import { createStreamDB } from "@durable-streams/state/db";
import {
  durableStreamConnection,
  materializeSnapshotFromDurableStream,
  toDurableChatSessionResponse,
} from "@durable-streams/tanstack-ai-transport";
import { YjsProvider } from "@durable-streams/y-durable-streams";
import { YjsServer } from "@durable-streams/y-durable-streams/server";
import * as Y from "yjs";

const [scenario, base] = process.argv.slice(2);
const url = `${base}/v1/stream/${scenario}`;
const range = (length) => Array.from({ length }, (_, n) => n);

async function eventually(what, holds) {
  for (const started = Date.now(); !(await holds()); await sleep(20)) {
    assert.ok(Date.now() - started < 60_000, `timed out waiting until ${what}`);
  }
}

/** One turn of a TanStack chat, whose scripted answer has these tokens. */
function turn(number, tokens) {
  const messageId = `answer-${number}`;
  const responseStream = [
    { type: "TEXT_MESSAGE_START", messageId, role: "assistant" },
    ...tokens.map((delta) => ({ type: "TEXT_MESSAGE_CONTENT", messageId, delta })),
    { type: "TEXT_MESSAGE_END", messageId },
  ];
  const newMessages = [{ id: `question-${number}`, role: "user", parts: [{ type: "text", content: `${number}?` }] }];
  return toDurableChatSessionResponse({ stream: { writeUrl: url }, newMessages, responseStream, mode: "await" });
}

const texts = (messages) => messages.map((message) => message.parts[0].content);

const scenarios = {
  async state() {
    const anything = { "~standard": { version: 1, vendor: "tailwater", validate: (value) => ({ value }) } };
    const schema = createStateSchema({ users: { schema: anything, type: "user", primaryKey: "id" } });
    const writer = await DurableStream.create({ url, contentType: "application/json" });
    const write = (event) => writer.append(JSON.stringify(event));
    await Promise.all(range(300).map((n) => write(schema.users.upsert({ value: { id: `${n % 3}`, n } }))));

    const db = createStreamDB({ streamOptions: { url, contentType: "application/json" }, live: "sse", state: schema });
    await db.preload();
    const numbers = (users) => [...users].map((user) => user.n).sort();
    assert.deepEqual(numbers(db.collections.users.values()), [297, 298, 299]);
    await write(schema.users.delete({ key: "0" }));
    await write(schema.users.update({ value: { id: "1", n: 300 }, headers: { txid: "last" } }));
    await db.utils.awaitTxId("last", 60_000);
    assert.deepEqual(numbers(db.collections.users.values()), [299, 300]);
    db.close();

    const replayed = new MaterializedState();
    replayed.applyBatch(await (await stream({ url, live: false })).json());
    assert.deepEqual(numbers(replayed.getType("user").values()), [299, 300]);
  },

  async yjs() {
    const server = new YjsServer({ port: 0, host: "127.0.0.1", dsServerUrl: base, compactionThreshold: 500 });
    const baseUrl = `${await server.start()}/v1/yjs/notes`;
    const join = async () => {
      const doc = new Y.Doc();
      const provider = new YjsProvider({ doc, baseUrl, docId: "draft" });
      await eventually("the document is synced", () => provider.synced);
      return doc.getText("body");
    };
    const editors = [await join(), await join()];
    const hasSnapshot = async () => {
      const redirect = await fetch(`${baseUrl}/docs/draft?offset=snapshot`, { redirect: "manual" });
      return redirect.headers.get("location").includes("_snapshot");
    };

    let expected = "";
    const type = async (n) => {
      const line = `line ${n}, typed in turn\n`;
      editors[n % 2].insert(expected.length, line);
      expected += line;
      await eventually("the other editor has the line", () => editors[1 - (n % 2)].toString() === expected);
    };
    for (const n of range(30)) await type(n);
    await eventually("the updates are compacted", hasSnapshot);
    await type(30);
    const latecomer = await join();
    await eventually("a latecomer has the snapshot and all after it", () => latecomer.toString() === expected);
  },

  async tanstack() {
    await turn(0, ["Hel", "lo"]);
    const chunks = durableStreamConnection({ sendUrl: url, readUrl: url }).subscribe();
    assert.deepEqual(texts((await chunks.next()).value.messages), ["0?", "Hello"]);
    await turn(1, ["wor", "ld"]);
    const deltas = [];
    for await (const chunk of chunks) {
      deltas.push(chunk.delta ?? "");
      if (chunk.type === "TEXT_MESSAGE_END" && chunk.messageId === "answer-1") break;
    }
    assert.equal(deltas.join(""), "1?world");
    const snapshot = await materializeSnapshotFromDurableStream({ readUrl: url });
    assert.deepEqual(texts(snapshot.messages), ["0?", "Hello", "1?", "world"]);
  },

  // The server's pages must hold 10 messages. The manual tells of this trap, and of the way round it.
  async "tanstack-pages"() {
    for (const n of range(3)) await turn(n, ["a", "b", "c", "d", "e"]);
    assert.deepEqual(texts((await materializeSnapshotFromDurableStream({ readUrl: url })).messages), ["0?", "abcde"]);
    const whole = await durableStreamConnection({ sendUrl: url, readUrl: url }).subscribe().next();
    assert.deepEqual(texts(whole.value.messages), ["0?", "abcde", "1?", "abcde", "2?", "abcde"]);
  },
};

await scenarios[scenario]();
console.log("ok");
// The packages leave readers and timers running.
process.exit();
