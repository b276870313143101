// Repeats a step while the tab is visible.
//
// The inspector polls, and never holds a connection as SSE or a long-poll would. Over HTTP/1.1 a browser has six
// connections to a host for all its tabs, and a held one does not tell a quiet stream from a frozen server.

import { isRateLimited } from "./http.js";

/** Under a rate limit, the page may be using up what a writer with the same credential needs. */
const LIMITED_REST_MS = 1000;

export class Poller {
  #isWanted = false;
  #stopWaiting = () => {};

  /**
   * @param {() => Promise<number>} step Gives the milliseconds until the next, or Infinity to wait for `wake`.
   * @param {AbortSignal} signal
   */
  constructor(step, signal) {
    document.addEventListener("visibilitychange", () => this.wake(), { signal });
    signal.addEventListener("abort", () => this.wake());
    // Later, so that the caller is whole before its first step.
    queueMicrotask(() => this.#run(step, signal));
  }

  /** Takes the next step at once, or right after the one that is under way. */
  wake() {
    this.#isWanted = true;
    this.#stopWaiting();
  }

  /**
   * @param {() => Promise<number>} step
   * @param {AbortSignal} signal
   */
  async #run(step, signal) {
    while (!signal.aborted) {
      this.#isWanted = false;
      const rest = document.hidden ? Infinity : await step();
      if (this.#isWanted) continue;
      let timer = 0;
      await new Promise((resolve) => {
        this.#stopWaiting = () => resolve(undefined);
        if (rest < Infinity) timer = window.setTimeout(resolve, Math.max(rest, isRateLimited() ? LIMITED_REST_MS : 0));
      });
      clearTimeout(timer);
    }
  }
}
