// The open stream: its state, its details and what can be done to it.

import * as api from "./api.js";
import { composeFor } from "./compose.js";
import { askToConfirm } from "./dialogs.js";
import { byId, setText } from "./dom.js";
import { amount, duration, size } from "./format.js";
import { linkTo } from "./list.js";
import { Log } from "./log.js";
import { positionOf } from "./offsets.js";
import { Rate } from "./rate.js";
import { Reader } from "./reader.js";
import { Tools } from "./tools.js";
import { Watch } from "./watch.js";

const VIEWS = {
  json: { formatted: "Formatted", sent: "As sent" },
  text: { text: "Text", hex: "Hex" },
  binary: { hex: "Hex", text: "Text" },
};
/** @type {Record<string, string | undefined>} */
const NOTICES = {
  Deleted: "You have deleted this stream.",
  Replaced: "This stream was deleted, and another has been created at its path.",
};

const heading = byId("path", HTMLElement);
const view = byId("view", HTMLSelectElement);
/** @param {string} id */
const button = (id) => byId(id, HTMLButtonElement);
const chosenView = () => /** @type {import("./rows.js").View} */ (view.value);

export class StreamView {
  /** @type {{ log: Log, reader: Reader, rate: Rate } | undefined} Once the server has described the stream. */
  #contents;
  /** The user has asked for it, and has not been refused. */
  #isDeleted = false;
  #life = new AbortController();
  #watch;
  #onChanged;

  /**
   * @param {string} path
   * @param {() => void} onChanged Called when the list of streams may be out of date.
   */
  constructor(path, onChanged) {
    this.#onChanged = onChanged;
    this.#watch = new Watch(path, () => this.#hear(), this.#life.signal);
    setText(heading, path);
    view.onchange = () => this.#contents?.log.setView(chosenView());
    button("pause").onclick = () => this.togglePause();
    button("close").onclick = () => this.#confirm("Close", "Nothing can be appended to it ever again. It can still be read.", api.close);
    button("delete").onclick = () =>
      this.#confirm("Delete", "Its data is removed and its readers are cut off. This cannot be undone.", async (head) => {
        this.#isDeleted = true;
        await api.remove(head).catch((error) => {
          this.#isDeleted = false;
          throw error;
        });
      });
    this.#draw();
  }

  leave() {
    this.#life.abort();
  }

  togglePause() {
    if (button("pause").matches(":disabled")) return;
    this.#contents?.reader.togglePause();
    this.#draw();
  }

  #hear() {
    const { head, state } = this.#watch;
    if (head && !this.#contents) this.#open(head);
    if (head && state === "Connected") this.#contents?.rate.sample(head);
    this.#draw();
  }

  /** @param {api.Head} head */
  #open(head) {
    const [watch, { signal }] = [/** @type {Watch & { head: api.Head }} */ (this.#watch), this.#life];
    view.replaceChildren(...Object.entries(VIEWS[head.format]).map(([value, name]) => new Option(name, value)));
    const [log, rate] = [new Log(head.format === "json", chosenView()), new Rate(head)];
    const reader = new Reader(watch, log, { onNews: () => this.#draw(), onEphemeral: (more) => rate.addEphemeral(more) }, signal);
    this.#contents = { log, reader, rate };
    new Tools(watch, reader, signal);
    composeFor(head, () => this.#changed());
  }

  #changed() {
    this.#watch.refresh();
    this.#onChanged();
  }

  /**
   * @param {"Close" | "Delete"} verb
   * @param {string} effect
   * @param {(stream: api.Head, reason: string) => Promise<void>} action
   */
  #confirm(verb, effect, action) {
    const { head } = this.#watch;
    if (!head) return;
    askToConfirm(
      { verb, path: head.path, effect },
      (reason) => action(head, reason).finally(() => this.#changed()),
      // The button that had the focus is about to be disabled.
      () => heading.focus(),
    );
  }

  get #label() {
    const [{ state, head }, { reader, log } = {}] = [this.#watch, this.#contents ?? {}];
    if (state === "Gone") return this.#isDeleted ? "Deleted" : head ? "Gone" : "Not found";
    if (state !== "Connected") return state;
    if (head?.closed) return "Closed";
    if (reader?.isPaused) return "Paused";
    if (!log?.last) return "Connecting";
    return reader?.isCurrent && !reader.error ? "Live" : log.isFollowing ? "Catching up" : "Not following";
  }

  #draw() {
    const [{ state, head, error }, label, focused] = [this.#watch, this.#label, document.activeElement];
    const isOver = ["Gone", "Replaced", "Stopped"].includes(state);
    setText("state", label);
    byId("state", HTMLElement).className = label.toLowerCase().replace(" ", "-");
    setText("stream-notice", NOTICES[label] ?? "");
    const gone = "The stream was deleted or has expired. Below is what this page last had of it.";
    setText("stream-error", NOTICES[label] ? "" : label === "Gone" ? gone : error || (this.#contents?.reader.error ?? ""));
    button("reopen").hidden = state !== "Replaced" && state !== "Stopped";
    setText("reopen", state === "Replaced" ? "Open the new stream" : "Try again");
    button("delete").disabled = byId("tools", HTMLFieldSetElement).disabled = isOver || !head;
    button("close").disabled = byId("append-fields", HTMLFieldSetElement).disabled = isOver || !head || head.closed;
    byId("contents", HTMLElement).hidden = !this.#contents || Boolean(NOTICES[label]);
    if (head && this.#contents) {
      const { reader, log, rate } = this.#contents;
      describe(head);
      rate.draw(state === "Connected", reader.seesAllEphemeral);
      setText("pause", reader.isPaused ? "Resume" : "Pause");
      button("pause").disabled = head.closed && !reader.isPaused;
      setText("newer", reader.isPaused || !log.isFollowing ? reader.newer : "");
    }
    const isLost = focused?.closest("#stream") && (focused.matches(":disabled") || !focused.checkVisibility());
    if (isLost) heading.focus();
  }
}

/** @param {api.Head} head */
function describe(head) {
  const stored = size(positionOf(head.tail) - positionOf(head.start));
  const facts = {
    type: head.contentType,
    mode: head.mode,
    size: stored,
    total: head.format === "json" ? amount("json", head.end) : "",
    expires: head.ttl ? `after ${duration(Number(head.ttl))} idle` : head.expiresAt ? new Date(head.expiresAt).toLocaleString() : "never",
    "idle-close": head.idleClose && !head.closed ? `after ${duration(Number(head.idleClose))} without an append` : "",
    "close-reason": head.closeReason,
    source: head.source,
    tail: head.tail,
  };
  for (const [id, text] of Object.entries(facts)) {
    setText(id, text);
    byId(id, HTMLElement).closest("div")?.toggleAttribute("hidden", !text);
  }
  byId("source", HTMLAnchorElement).href = linkTo(head.source);
}
