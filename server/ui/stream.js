// The open stream: its details, its messages and what can be done to it.

import * as api from "./api.js";
import { askToConfirm } from "./dialogs.js";
import { byId, onSubmit, setFormError, setText } from "./dom.js";
import { follow } from "./follow.js";
import { duration, explain, parseHex, size } from "./format.js";
import { Log } from "./log.js";
import { positionOf } from "./offsets.js";
import { Rate } from "./rate.js";

const DRAW_MS = 100;
/** After a slow drawing, the page is left alone for this many times as long. */
const REST_FACTOR = 5;

const VIEWS = {
  json: { formatted: "Formatted", text: "As sent" },
  text: { text: "Text", hex: "Hex" },
  binary: { hex: "Hex", text: "Text" },
};
const PROMPTS = {
  json: "A JSON message, or an array of several. Ctrl+Enter appends.",
  text: "Text, sent as typed. Ctrl+Enter appends.",
  binary: "Bytes, such as 00 ff 1a. Ctrl+Enter appends.",
};
const MISSES = {
  earlier: "Earlier data is not shown.",
  gap: "Gap: some messages at or after this point are no longer kept.",
  trimmed: "Gap: retention removed data before it was read. Skipped to the tail.",
  lag: "The stream is faster than this page can read. Skipped to the tail.",
};
const GONE = ["STREAM_NOT_FOUND", "STREAM_DELETED", "STALE_OFFSET"];

export const draft = byId("draft", HTMLTextAreaElement);
const form = byId("append", HTMLFormElement);
const encoding = byId("draft-encoding", HTMLSelectElement);
const view = byId("view", HTMLSelectElement);
/** @param {string} id */
const button = (id) => byId(id, HTMLButtonElement);
const chosenView = () => /** @type {import("./log.js").View} */ (view.value);

export class StreamView {
  /** @type {"Connecting" | "Live" | "Reconnecting" | "Closed" | "Gone" | "Stopped"} */
  #state = "Connecting";
  /** @type {{ head: api.Head, log: Log, rate: Rate } | undefined} Once the server has described the stream. */
  #contents;
  #error = "";
  #isPaused = false;
  #life = new AbortController();
  #path;
  #onChanged;

  /**
   * @param {string} path
   * @param {() => void} onChanged Called when the list of streams may be out of date.
   */
  constructor(path, onChanged) {
    this.#path = path;
    this.#onChanged = onChanged;
    setText("path", path);
    setFormError(form, "");
    onSubmit(form, () => this.#append());
    view.onchange = () => this.#contents?.log.setView(chosenView());
    button("pause").onclick = () => this.togglePause();
    button("close").onclick = () =>
      this.#confirm("Close", "Nothing can be appended to it ever again. It can still be read.", api.close);
    button("delete").onclick = () =>
      this.#confirm("Delete", "Its data is removed and its readers are cut off. This cannot be undone.", api.remove);
    this.#follow();
    this.#keepDrawing();
  }

  leave() {
    this.#life.abort();
  }

  togglePause() {
    if (button("pause").disabled) return;
    this.#isPaused = !this.#isPaused;
    if (!this.#isPaused) this.#contents?.log.draw(true);
    this.#draw();
  }

  /** Events do not say how far retention has moved the start. */
  async refresh() {
    const contents = this.#contents;
    if (!contents || !["Live", "Closed"].includes(this.#state)) return;
    try {
      contents.head.start = (await api.head(this.#path, this.#life.signal)).start;
    } catch (error) {
      // A closed stream has no live reader to hear of its end.
      if (this.#state === "Closed" && isGone(error)) this.#stop(error);
    }
  }

  async #follow() {
    /** @type {import("./follow.js").Listener} */
    const listener = {
      head: (head) => this.#describe(head),
      batch: (batch) => {
        const amount = this.#contents?.log.add(batch) ?? 0;
        if (batch.isLive) this.#contents?.rate.add(amount);
      },
      reached: (offset) => {
        if (this.#contents && offset > this.#contents.head.tail) this.#contents.head.tail = offset;
        [this.#state, this.#error] = ["Live", ""];
      },
      missed: (cause) => {
        this.#contents?.log.note(MISSES[cause], cause !== "earlier");
        if (cause === "lag" || cause === "trimmed") this.#contents?.rate.miss();
      },
      retrying: (error) => {
        [this.#state, this.#error] = ["Reconnecting", error instanceof api.ApiError ? explain(error) : ""];
      },
    };
    try {
      await follow(this.#path, listener, this.#life.signal);
      this.#state = "Closed";
      this.#contents?.log.note("The stream is closed.", false);
      this.#onChanged();
    } catch (error) {
      if (!this.#life.signal.aborted) this.#stop(error);
    }
  }

  /** @param {unknown} error */
  #stop(error) {
    this.#state = isGone(error) ? "Gone" : "Stopped";
    this.#error = explain(error);
    if (isGone(error)) {
      this.#contents?.log.note("The stream was deleted, has expired or has been replaced.", true);
      this.#onChanged();
    }
  }

  /** @param {api.Head} head */
  #describe(head) {
    this.#life.signal.throwIfAborted();
    if (this.#contents) {
      this.#contents.head = head;
      return;
    }
    view.replaceChildren(...Object.entries(VIEWS[head.format]).map(([value, name]) => new Option(name, value)));
    draft.placeholder = PROMPTS[head.format];
    encoding.hidden = head.format !== "binary";
    const isJson = head.format === "json";
    this.#contents = { head, log: new Log(byId("log", HTMLElement), isJson, chosenView()), rate: new Rate(isJson) };
  }

  async #append() {
    if (!this.#contents) return;
    const { contentType, format } = this.#contents.head;
    const text = draft.value;
    const body = format === "binary" && encoding.value === "hex" ? parseHex(text) : text;
    await api.append(this.#path, body, { contentType, mode: byId("draft-mode", HTMLSelectElement).value });
    if (draft.value === text) draft.value = "";
    this.#onChanged();
  }

  /**
   * @param {string} verb
   * @param {string} effect
   * @param {(path: string) => Promise<void>} action
   */
  #confirm(verb, effect, action) {
    askToConfirm({ verb, path: this.#path, effect }, async () => {
      await action(this.#path);
      this.#onChanged();
      this.refresh();
    });
  }

  #keepDrawing() {
    if (this.#life.signal.aborted) return;
    const began = performance.now();
    this.#draw();
    const rest = Math.max(DRAW_MS, REST_FACTOR * (performance.now() - began));
    // No frame comes while the tab is hidden.
    setTimeout(() => requestAnimationFrame(() => this.#keepDrawing()), rest);
  }

  #draw() {
    const state = this.#state;
    const isOver = ["Closed", "Gone", "Stopped"].includes(state);
    const label = state === "Live" && this.#isPaused ? "Paused" : state;
    setText("state", label);
    byId("state", HTMLElement).className = label.toLowerCase();
    setText("stream-error", this.#error);
    setText("pause", this.#isPaused ? "Resume" : "Pause");
    button("pause").disabled = isOver && !this.#isPaused;
    button("reopen").hidden = state !== "Gone" && state !== "Stopped";
    button("delete").disabled = state === "Gone";
    button("close").disabled = byId("append-fields", HTMLFieldSetElement).disabled = state === "Gone" || state === "Closed";
    byId("contents", HTMLElement).hidden = !this.#contents;
    if (!this.#contents) return;

    const { head, log, rate } = this.#contents;
    setText("type", head.contentType);
    setText("mode", head.mode);
    setText("size", size(Math.max(0, positionOf(head.tail) - positionOf(head.start))));
    setText("expires", expiry(head));
    setText("tail", head.tail);
    rate.draw();
    if (!this.#isPaused) log.draw(false);
    setText("waiting", log.backlog && `${log.backlog} since the pause`);
  }
}

/** @param {unknown} error */
function isGone(error) {
  return error instanceof api.ApiError && GONE.includes(error.code);
}

/** @param {api.Head} head */
function expiry({ ttl, expiresAt }) {
  if (ttl) return `after ${duration(Number(ttl))} idle`;
  return expiresAt ? new Date(expiresAt).toLocaleString() : "never";
}

draft.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
