// What is true of the open stream: whether the server answers, and whether the stream is still the same one.

import * as api from "./api.js";
import { explain } from "./format.js";
import { hasCode, isPassing } from "./http.js";
import { Poller } from "./poller.js";

const POLL_MS = 500;
const RETRY_MS = 1000;
/** A server that takes longer is not called live. The wait then grows, so that a slow link still gets through. */
const FIRST_WAIT_MS = 3000;
const LONGEST_WAIT_MS = 24_000;

export class Watch {
  /** @type {"Connecting" | "Connected" | "Reconnecting" | "Gone" | "Replaced" | "Stopped"} */
  state = "Connecting";
  /** @type {api.Head | undefined} The latest, and always of the stream that was found first. */
  head;
  error = "";
  #waitMs = FIRST_WAIT_MS;
  #poller;

  /**
   * @param {string} path
   * @param {() => void} onNews
   * @param {AbortSignal} signal
   */
  constructor(path, onNews, signal) {
    this.#poller = new Poller(async () => {
      if (this.state === "Replaced" || this.state === "Stopped") return Infinity;
      await this.#ask(path, signal);
      if (!signal.aborted) onNews();
      return this.state === "Connected" ? POLL_MS : RETRY_MS;
    }, signal);
    // What was known before the tab was hidden may no longer hold.
    const forget = () => {
      if (this.state === "Connected") this.state = "Connecting";
      onNews();
    };
    document.addEventListener("visibilitychange", forget, { signal });
  }

  refresh() {
    this.#poller.wake();
  }

  /**
   * @param {string} path
   * @param {AbortSignal} signal
   */
  async #ask(path, signal) {
    try {
      const began = performance.now();
      const head = await api.head(path, { signal, waitMs: this.#waitMs });
      if (performance.now() - began < FIRST_WAIT_MS) this.#waitMs = FIRST_WAIT_MS;
      this.error = "";
      if (this.head && this.head.id !== head.id) this.state = "Replaced";
      else [this.state, this.head] = [document.hidden ? "Connecting" : "Connected", head];
    } catch (error) {
      const isGone = hasCode(error, "STREAM_NOT_FOUND", "STREAM_DELETED");
      this.state = isGone ? "Gone" : isPassing(error) ? "Reconnecting" : "Stopped";
      this.error = explain(error);
      if (isPassing(error)) this.#waitMs = Math.min(2 * this.#waitMs, LONGEST_WAIT_MS);
    }
  }
}
