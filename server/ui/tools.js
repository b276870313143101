// The ways through a long stream: going to a place, searching it and downloading it.

import { isLinesOfJson } from "./api.js";
import { byId, make, save, setText } from "./dom.js";
import { count, explain, parseTime, size } from "./format.js";
import { positionOf } from "./offsets.js";
import { scan } from "./pages.js";
import { search } from "./search.js";

const HITS_AT_A_TIME = 100;

const [place, wanted] = [byId("place", HTMLInputElement), byId("wanted", HTMLInputElement)];
const [more, stop] = [byId("more-hits", HTMLButtonElement), byId("stop-task", HTMLButtonElement)];
const [task, hits, progress] = [byId("task", HTMLElement), byId("hits", HTMLElement), byId("progress", HTMLProgressElement)];

export class Tools {
  /** The search or the download. There is one at a time. */
  #task = new AbortController();
  #watch;
  #reader;
  #signal;

  /**
   * @param {{ head: import("./api.js").Head }} watch
   * @param {import("./reader.js").Reader} reader
   * @param {AbortSignal} signal
   */
  constructor(watch, reader, signal) {
    this.#watch = watch;
    this.#reader = reader;
    this.#signal = signal;
    place.value = wanted.value = "";
    place.placeholder = `Go to ${watch.head.format === "json" ? "number" : "byte"} or time`;
    task.hidden = true;
    setText("tools-error", "");
    /** @param {() => Promise<void>} action */
    const handler = (action) => (/** @type {Event} */ event) => {
      event.preventDefault();
      this.#try(action);
    };
    byId("to-start", HTMLElement).onclick = handler(() => reader.goTo({ offset: "-1" }, "start"));
    byId("to-latest", HTMLElement).onclick = handler(() => reader.goToLatest());
    byId("go", HTMLElement).onsubmit = handler(() => this.#go(place.value.trim()));
    byId("search", HTMLElement).onsubmit = handler(() => this.#search(wanted.value));
    byId("download", HTMLElement).onclick = handler(() => this.#download());
    stop.onclick = () => {
      this.#task.abort();
      task.hidden = true;
      wanted.focus();
    };
  }

  /** @param {() => Promise<void>} action */
  async #try(action) {
    setText("tools-error", "");
    try {
      await action();
    } catch (error) {
      const wasStopped = error instanceof DOMException && error.name === "AbortError";
      if (!wasStopped && !this.#signal.aborted) setText("tools-error", explain(error));
    }
  }

  /** @param {string} typed */
  async #go(typed) {
    const isNumber = /^#?(\d+|\d{1,3}(,\d{3})+)$/.test(typed);
    const name = !isNumber ? "since" : this.#watch.head.format === "json" ? "from-message" : "from-byte";
    await this.#reader.goTo({ [name]: isNumber ? Number(typed.replace(/\D/g, "")) : parseTime(typed) }, { index: 0, length: 0 });
  }

  #begin() {
    this.#task.abort();
    this.#task = new AbortController();
    hits.replaceChildren();
    [task.hidden, more.hidden, progress.value] = [false, true, 0];
    const { head } = this.#watch;
    const [start, tail] = [head.start, head.tail].map(positionOf);
    return {
      head,
      signal: AbortSignal.any([this.#signal, this.#task.signal]),
      /** @param {string} offset */
      reach: (offset) => (progress.value = Math.min((positionOf(offset) - start) / Math.max(tail - start, 1), 1)),
    };
  }

  /**
   * Shows `doing` while the work runs, and then what it says that it did.
   * @param {string} doing
   * @param {() => Promise<string>} work
   */
  async #run(doing, work) {
    const mine = this.#task;
    /** @param {string} status @param {string} button */
    const show = (status, button) => {
      if (mine !== this.#task || this.#signal.aborted) return;
      setText("task-status", status);
      setText(stop, button);
    };
    show(doing, "Stop");
    try {
      show(await work(), "Dismiss");
    } catch (error) {
      show("Stopped before the end.", "Dismiss");
      throw error;
    }
  }

  /** @param {string} text */
  async #search(text) {
    const { head, signal, reach } = this.#begin();
    const found = search(head, text, byId("view", HTMLSelectElement).value === "hex", signal);
    let total = 0;
    const searchOn = () =>
      this.#run("Searching…", async () => {
        more.hidden = true;
        hits.replaceChildren();
        while (hits.children.length < HITS_AT_A_TIME) {
          const { done, value } = await found.next();
          signal.throwIfAborted();
          if (done) {
            progress.value = 1;
            return `${count(total, "hit")} in the whole stream.`;
          }
          if (typeof value === "string") reach(value);
          else hits.append(this.#hitRow(value, ++total));
        }
        more.hidden = false;
        return `${count(total, "hit")} so far.`;
      });
    more.onclick = () => {
      stop.focus();
      this.#try(searchOn);
    };
    await searchOn();
  }

  /**
   * @param {import("./search.js").Hit} hit
   * @param {number} ordinal
   */
  #hitRow({ label, excerpt: [before, match, after], start, target }, ordinal) {
    const button = make("button", "", make("span", "hint", label), " ", before, make("mark", "", match), after);
    button.onclick = () => this.#try(() => this.#reader.goTo(start, target));
    return Object.assign(make("li", "", button), { value: ordinal });
  }

  async #download() {
    const { head, signal, reach } = this.#begin();
    await this.#run("Downloading…", async () => {
      const isJson = head.format === "json";
      /** @type {Blob[]} A browser can keep these on disk. */
      const parts = [];
      for await (const { bytes, nextOffset } of scan(head, false, signal)) {
        if (!isJson) parts.push(new Blob([bytes]));
        else if (bytes.length > 2) parts.push(new Blob([parts.length > 0 ? "," : "", bytes.subarray(1, -1)]));
        reach(nextOffset);
      }
      const extension = isLinesOfJson(head.contentType) ? "ndjson" : { json: "json", text: "txt", binary: "bin" }[head.format];
      const [name, file] = [`${head.path.replaceAll("/", "-")}.${extension}`, new Blob(isJson ? ["[", ...parts, "]"] : parts)];
      save(name, file);
      progress.value = 1;
      return `Downloaded ${size(file.size)}.`;
    });
  }
}
