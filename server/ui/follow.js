// Follows one stream from near its tail, through reconnections, until it ends.

import * as api from "./api.js";
import { offsetNearTail, positionOf } from "./offsets.js";
import { decodeBase64, events } from "./sse.js";

const LAST_MESSAGES = 50;
const LAST_BYTES = { text: 16384, binary: 4096 };
/** A reader that has been behind the tail for this long goes there. */
const MAX_LAG_MS = 3000;
const MAX_RETRY_MS = 5000;

/**
 * @typedef {object} Batch
 * @property {Uint8Array} bytes On a JSON stream, an array of messages.
 * @property {boolean} isLive It was appended after the reading began.
 * @property {boolean} isEphemeral All of it is known to be.
 * @property {number | undefined} position Where it begins, if all of it is known to be durable.
 *
 * @typedef {object} Listener
 * @property {(head: api.Head) => void} head
 * @property {(batch: Batch) => void} batch
 * @property {(offset: string) => void} reached
 * @property {(cause: "earlier" | "gap" | "trimmed" | "lag") => void} missed
 * @property {(error: unknown) => void} retrying
 */

/**
 * Resolves at the end of a closed stream. Rejects on a refusal, and when aborted.
 * @param {string} path
 * @param {Listener} listener
 * @param {AbortSignal} signal
 */
export async function follow(path, listener, signal) {
  /** @type {Reader | undefined} */
  let reader;
  let [failures, isFirst] = [0, true];
  for (;;) {
    try {
      if (!reader) {
        reader = await Reader.nearTail(path, isFirst, listener, signal);
        isFirst = false;
      }
      const end = await reader.read(() => (failures = 0));
      if (end === "closed") return;
      if (end === "lag") {
        listener.missed("lag");
        reader = undefined;
      }
    } catch (error) {
      signal.throwIfAborted();
      if (error instanceof api.ApiError && error.code === "OFFSET_TRIMMED") {
        listener.missed("trimmed");
        reader = undefined;
      } else if (isPassing(error)) {
        listener.retrying(error);
      } else {
        throw error;
      }
      await new Promise((resolve) => setTimeout(resolve, Math.min(250 * 2 ** failures++, MAX_RETRY_MS)));
    }
  }
}

/** @param {unknown} error */
function isPassing(error) {
  // A body that is cut off fails with a TypeError.
  if (!(error instanceof api.ApiError)) return error instanceof TypeError;
  return error.status === 0 ? ["", "INTERNAL"].includes(error.code) : error.status === 429 || error.status >= 500;
}

class Reader {
  /** @type {string | undefined} After the last event. */
  #offset;
  #path;
  #tail;
  #start;
  #listener;
  #signal;

  /**
   * @param {string} path
   * @param {boolean} wantsHistory If not, it starts at the tail itself, and so repeats nothing.
   * @param {Listener} listener
   * @param {AbortSignal} signal
   */
  static async nearTail(path, wantsHistory, listener, signal) {
    const head = await api.head(path, signal);
    listener.head(head);
    /** @type {Record<string, string>} */
    let start = { offset: head.tail };
    if (wantsHistory && head.format === "json") {
      start = { last: String(LAST_MESSAGES) };
    } else if (wantsHistory && head.format !== "json") {
      start = { offset: await offsetNearTail(path, head, LAST_BYTES[head.format], signal) };
      if (start.offset !== "-1") listener.missed("earlier");
    }
    return new Reader(path, head.tail, start, listener, signal);
  }

  /**
   * @param {string} path
   * @param {string} tail What lies before it is history.
   * @param {Record<string, string>} start
   * @param {Listener} listener
   * @param {AbortSignal} signal
   */
  constructor(path, tail, start, listener, signal) {
    this.#path = path;
    this.#tail = tail;
    this.#start = start;
    this.#listener = listener;
    this.#signal = signal;
    if (start.offset === tail) this.#offset = tail;
  }

  /**
   * Reads one response.
   * @param {() => void} onProgress
   * @returns {Promise<"closed" | "lag" | "ended">}
   */
  async read(onProgress) {
    const from = this.#offset ? { offset: this.#offset } : this.#start;
    const { body } = await api.read(this.#path, { ...from, live: "sse", encoding: "base64" }, this.#signal);
    /** @type {number | undefined} */
    let behindSince;
    let [pending, hasProgressed] = ["", false];
    for await (const { name, data } of body ? events(body) : []) {
      this.#signal.throwIfAborted();
      if (name === "data") {
        // Held until its control event, so that a cut between the two repeats nothing.
        pending = data;
      } else if (name === "error") {
        const { code, message } = JSON.parse(data);
        if (code === "UNAUTHORIZED") api.credential.onNeeded(message, false);
        throw new api.ApiError(0, code, message);
      } else if (name === "control") {
        const control = JSON.parse(data);
        this.#deliver(decodeBase64(pending), control.streamNextOffset, control.streamGap);
        [pending, hasProgressed] = ["", true];
        onProgress();
        if (control.streamClosed) return "closed";
        behindSince = control.upToDate ? undefined : (behindSince ?? performance.now());
        if (behindSince !== undefined && performance.now() - behindSince > MAX_LAG_MS) return "lag";
      }
    }
    if (!hasProgressed) throw new api.ApiError(0, "", "the response held no event");
    return "ended";
  }

  /**
   * @param {Uint8Array} bytes
   * @param {string} next
   * @param {boolean | undefined} followsGap
   */
  #deliver(bytes, next, followsGap) {
    const previous = this.#offset;
    const isLive = previous !== undefined && previous >= this.#tail;
    // A made-up offset has no tick, so the server sees a gap wherever there ever was an ephemeral message.
    const isMadeUp = previous === undefined && (this.#start.offset ?? "-1") !== "-1";
    if (followsGap && !isMadeUp) this.#listener.missed("gap");
    if (bytes.length > 0) {
      const position = positionOf(previous ?? this.#start.offset ?? "-1");
      const stored = positionOf(next) - position;
      const isDurable = stored === bytes.length;
      this.#listener.batch({ bytes, isLive, isEphemeral: stored === 0, position: isDurable ? position : undefined });
    }
    this.#offset = next;
    this.#listener.reached(next);
  }
}
