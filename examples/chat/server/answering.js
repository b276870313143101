// Stores a question, and writes the model's answer to its stream.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { toDurableStreamResponse } from "@durable-streams/aisdk-transport";
import { streamText } from "ai";
import { reliableFetch } from "../../reliable-fetch.js";
import { answerUrl, expectOk, readAnswer, readTurns, turnsUrl } from "../streams.js";

const IDLE_CLOSE_SECONDS = 10;
const HEARTBEAT_MS = 1000;
/** Heartbeats would keep the answer of a model that hangs open for ever. */
const LONGEST_ANSWER_MS = 10 * 60_000;
const TURNS_OF_CONTEXT = 10;
/** The AI SDK leaves a transient chunk out of the message. */
const HEARTBEAT = JSON.stringify({ type: "data-heartbeat", data: null, transient: true });

/** @typedef {import("../streams.js").Chat} Chat */
/** @typedef {import("../streams.js").Turn} Turn */

const plainFetch = globalThis.fetch;
globalThis.fetch = reliableFetch(plainFetch);

/** @type {(chat: Chat) => Record<string, string>} */
const jsonHeaders = (chat) => ({ ...chat.headers, "Content-Type": "application/json" });

/** @param {Chat} chat */
export async function createChat(chat) {
  await expectOk(await fetch(turnsUrl(chat), { method: "PUT", headers: jsonHeaders(chat) }));
}

/**
 * Returns once the question is stored, while the model goes on. A turn that is sent twice is answered once.
 * @param {import("ai").LanguageModel} model
 * @param {Chat} chat
 * @param {Turn} turn
 */
export async function ask(model, chat, turn) {
  const messages = [...(await earlierMessages(chat)), { role: /** @type {const} */ ("user"), content: turn.question }];

  // The answer's stream comes first, so that whoever sees the turn can read it.
  const created = await fetch(answerUrl(chat, turn.id), {
    method: "PUT",
    headers: { ...jsonHeaders(chat), "Stream-Idle-Close": String(IDLE_CLOSE_SECONDS) },
  });
  // 409: the turn was sent before, and its answer has ended.
  if (created.status !== 409) await expectOk(created);

  // `attempt` makes each call's body differ, so only one call gets a 2xx, however often its request is retried.
  const stored = await fetch(turnsUrl(chat), {
    method: "POST",
    headers: { ...jsonHeaders(chat), "Idempotency-Key": turn.id },
    body: JSON.stringify({ ...turn, attempt: randomUUID() }),
  });
  if (stored.status === 409) return;
  await expectOk(stored);

  writeAnswer(model, messages, chat, turn.id).catch(console.error);
}

/**
 * @param {Chat} chat
 * @returns {Promise<import("ai").ModelMessage[]>}
 */
async function earlierMessages(chat) {
  const { turns } = await readTurns(chat, { last: String(TURNS_OF_CONTEXT) });
  const answers = await Promise.all(turns.map((turn) => readAnswer(chat, turn.id)));
  const messages = turns.flatMap((turn, index) => [
    { role: /** @type {const} */ ("user"), content: turn.question },
    { role: /** @type {const} */ ("assistant"), content: answers[index].text },
  ]);
  // Providers refuse an empty message, which an answer that was stopped early leaves.
  return messages.filter((message) => message.content.trim() !== "");
}

/**
 * @param {import("ai").LanguageModel} model
 * @param {import("ai").ModelMessage[]} messages
 * @param {Chat} chat
 * @param {string} id
 */
async function writeAnswer(model, messages, chat, id) {
  const ended = new AbortController();
  const result = streamText({ model, messages, abortSignal: ended.signal, timeout: LONGEST_ANSWER_MS });
  const stream = { writeUrl: answerUrl(chat, id), headers: chat.headers, createIfMissing: false };
  try {
    await Promise.race([
      toDurableStreamResponse({ source: result.toUIMessageStream(), stream, mode: "await" }),
      heartbeatUntilClosed(chat, id, ended.signal),
    ]);
  } catch (error) {
    // 409: the user pressed Stop, and a token was on its way.
    if (/** @type {{ status?: number }} */ (error).status !== 409) throw error;
  } finally {
    ended.abort();
  }
}

/**
 * Keeps a silent model's answer from being closed as idle, and notices Stop while there is no token to write.
 * @param {Chat} chat
 * @param {string} id
 * @param {AbortSignal} signal
 */
async function heartbeatUntilClosed(chat, id, signal) {
  for (;;) {
    await sleep(HEARTBEAT_MS, undefined, { signal });
    // A lost heartbeat needs no retry, since the next one follows.
    const response = await plainFetch(answerUrl(chat, id), {
      method: "POST",
      headers: { ...jsonHeaders(chat), "Stream-Durability": "ephemeral" },
      body: HEARTBEAT,
      signal: AbortSignal.timeout(2 * HEARTBEAT_MS),
    }).catch(() => undefined);
    if (response?.headers.has("Stream-Closed")) return;
  }
}
