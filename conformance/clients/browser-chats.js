// One page follows 20 answers through the AI SDK transport, and a node is killed in the middle of them:
// node browser-chats.js WRITE_URL READ_URL PID_OF_THE_NODE STREAMS_AT_ONCE
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { toDurableStreamResponse } from "@durable-streams/aisdk-transport";
import { build } from "esbuild";
import { chromium } from "playwright-core";
import { reliableFetch } from "../../examples/reliable-fetch.js";

const CHATS = 20;
const TOKENS_AFTER_THE_KILL = 30;
const [writeBase, readBase, pid, atOnce] = process.argv.slice(2);
globalThis.fetch = reliableFetch();

const PAGE = `
import { createDurableChatTransport } from "@durable-streams/aisdk-transport";
import { reliableFetch } from "../examples/reliable-fetch.js";

globalThis.fetch = reliableFetch();
const transport = createDurableChatTransport({ api: "/chat" });
window.answers = {};
window.ask = async (chatId) => {
  const answer = (window.answers[chatId] = []);
  for await (const chunk of await transport.sendMessages({ chatId, messages: [] })) answer.push(chunk.delta);
  return answer;
};`;

let isKilled = false;
const written = {};

/** A scripted model, which talks until well after the kill. */
async function* model(tokens) {
  for (let left = TOKENS_AFTER_THE_KILL; left > 0; left -= isKilled ? 1 : 0) {
    tokens.push(` ${tokens.length}`);
    yield { type: "text-delta", id: "text", delta: tokens.at(-1) };
    await sleep(30);
  }
}

const bundle = await build({ stdin: { contents: PAGE, resolveDir: process.cwd() }, bundle: true, write: false });
const site = createServer(async (request, response) => {
  if (request.url !== "/chat") return response.end("an application on another port");
  const { id } = await json(request);
  const stream = { writeUrl: `${writeBase}/v1/stream/${id}`, readUrl: `${readBase}/v1/stream/${id}` };
  const started = await toDurableStreamResponse({ source: model((written[id] = [])), stream });
  response.writeHead(started.status, Object.fromEntries(started.headers)).end(await started.text());
}).listen(0, "127.0.0.1");
await once(site, "listening");

const browser = await chromium.launch({
  executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic"],
});
try {
  const page = await browser.newPage({ ignoreHTTPSErrors: true });
  page.setDefaultTimeout(60_000);
  await page.goto(`http://127.0.0.1:${site.address().port}`);
  await page.addScriptTag({ content: bundle.outputFiles[0].text });
  const ids = Array.from({ length: CHATS }, (_, n) => `chat-${pid}-${n}`);
  const answers = page.evaluate((ids) => Promise.all(ids.map(window.ask)), ids);

  // A reader that gets a token which was written after it had some is following live.
  const haveMoreThan = (counts) =>
    page.waitForFunction(
      ([counts, atOnce]) => Object.entries(window.answers).filter(([id, answer]) => answer.length > (counts[id] ?? 0)).length >= atOnce,
      [counts, Number(atOnce)],
    );
  await Promise.race([answers, haveMoreThan({})]);
  await haveMoreThan(Object.fromEntries(ids.map((id) => [id, written[id]?.length ?? Infinity])));
  process.kill(Number(pid), "SIGKILL");
  isKilled = true;
  assert.deepEqual(await answers, ids.map((id) => written[id]));
} finally {
  isKilled = true;
  await browser.close();
  site.close();
}
console.log("ok");
