// Asking, following and stopping, with nothing of how they look.
import { createDurableChatTransport } from "@durable-streams/aisdk-transport";
import { readUIMessageStream } from "ai";
import { answerUrl, expectOk, readAnswer, readTurns } from "../streams.js";

const TURNS_PER_PAGE = "10";
const RETRY_MS = 1000;

/** @typedef {import("../streams.js").Turn} Turn */

export class Conversation {
  #chat;
  #transport;
  /** @type {Map<string, Promise<ReadableStream<import("ai").UIMessageChunk>>>} The answers that this tab asked for. */
  #asked = new Map();

  /**
   * @param {import("../streams.js").Chat} chat
   * @param {Record<string, string>} signInHeaders
   */
  constructor(chat, signInHeaders) {
    this.#chat = chat;
    this.#transport = createDurableChatTransport({ api: "/api/chat", headers: signInHeaders });
  }

  /** @param {string} [before] A page's `firstOffset`. Without it, the newest page. */
  page(before) {
    return readTurns(this.#chat, { last: TURNS_PER_PAGE, ...(before && { before }) });
  }

  /**
   * The turns from every tab, this one included, so that all tabs show the same order.
   * @param {string} offset
   * @returns {AsyncGenerator<Turn>}
   */
  async *turnsAfter(offset) {
    for (;;) {
      await untilVisible();
      const page = await readTurns(this.#chat, { offset, live: "long-poll" });
      yield* page.turns;
      offset = page.nextOffset;
    }
  }

  /** @param {Turn} turn Safe to send again with the same id. */
  async ask({ id, question }) {
    const chunks = this.#transport.sendMessages({
      // The transport resumes one stream for each chat id, and here each turn has a stream.
      chatId: id,
      messages: [{ id, role: "user", parts: [{ type: "text", text: question }] }],
      trigger: "submit-message",
      messageId: undefined,
      abortSignal: undefined,
    });
    this.#asked.set(id, chunks);
    await chunks;
  }

  /**
   * The answer as it grows. The last one has an ending.
   * @param {string} id
   * @returns {AsyncGenerator<import("../streams.js").Answer>}
   */
  async *follow(id) {
    for (let pauseMs = 0; ; pauseMs = RETRY_MS) {
      await untilVisible();
      // The transport's reader can hang after its tab was hidden, so begin again then.
      const signal = abortedOnVisibilityChange();

      // The transport does not tell why its stream ended, so a plain read has the last word.
      const stored = await readAnswer(this.#chat, id);
      const asked = this.#asked.get(id);
      this.#asked.delete(id);
      yield stored;
      if (stored.ending) return;

      await new Promise((resolve) => setTimeout(resolve, pauseMs));
      const chunks = await (asked ?? this.#transport.reconnectToStream({ chatId: id })).catch(() => null);
      // The back end is away, and Tailwater will say what became of the answer.
      if (!chunks) continue;
      for await (const message of readUIMessageStream({ stream: chunks.pipeThrough(new TransformStream(), { signal }) })) {
        const text = message.parts.map((part) => (part.type === "text" ? part.text : "")).join("");
        // The transport begins with the answer's first word, which may already be on the page.
        if (text.length > stored.text.length) yield { text };
      }
    }
  }

  /** @param {string} id */
  async stop(id) {
    const headers = { "Stream-Closed": "true", "Stream-Close-Reason": "stopped" };
    await expectOk(await fetch(answerUrl(this.#chat, id), { method: "POST", headers }));
  }
}

/** A hidden tab leaves its connection to the others. */
async function untilVisible() {
  while (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

function abortedOnVisibilityChange() {
  const changed = new AbortController();
  document.addEventListener("visibilitychange", () => changed.abort(), { once: true });
  return changed.signal;
}
