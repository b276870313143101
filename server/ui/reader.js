// Decides which page the log needs next, and fetches it. The server keeps the stream, so the page need not:
// a pause, a hidden tab or a full log only stops the reading, which goes on later from the same offset.

import { amount, explain, number } from "./format.js";
import { hasCode } from "./http.js";
import { positionOf, spansEphemeral } from "./offsets.js";
import { PAGE_BYTES, PAGE_MESSAGES, messagesOf, readSmall, skim } from "./pages.js";
import { Poller } from "./poller.js";

/** @typedef {import("./api.js").Head} Head @typedef {import("./api.js").Page} Page */

const POLL_MS = 100;
const CATCH_UP_MS = 20;
const RETRY_MS = 1000;
/** For so long after data has come, it asks for more without waiting to hear that the tail has moved. */
const FLOWING_MS = 2000;
/** A follower that has read so many pages without reaching the tail goes straight there. */
const MAX_PAGES_BEHIND = 10;

const GAP = "Gap: some ephemeral messages after this point are no longer kept.";
const SKIPPED = "Skipped ahead to keep up. Scroll up, or press Start, for what was passed.";
const LEFT_OUT = "Scrolling back leaves out the ephemeral messages here. Go to a number before them to see those that are kept.";
const TRIMMED = "Gap: data was trimmed before this page had read it.";
const RESTORED = "The data that was shown here has been lost in a restore of the database.";

export class Reader {
  error = "";
  /** @type {string | undefined} While paused, the offset past which nothing is read. */
  #pausedAt;
  /** The number after the last durable message or byte in the log. */
  #end = 0;
  #pagesBehind = 0;
  /** The tail when it last went there. Until that moves, going again would get no further. */
  #latestTail = "";
  #flowedAt = -Infinity;
  #wasCurrentAt = -Infinity;
  /** Ends the reads that a jump makes pointless. */
  #place = new AbortController();
  #isJumping = false;
  #watch;
  #log;
  #onEphemeral;
  #signal;
  #poller;

  /**
   * @param {{ head: Head, state: string }} watch
   * @param {import("./log.js").Log} log
   * @param {{ onNews: () => void, onEphemeral: (amount: number) => void }} listener
   * @param {AbortSignal} signal
   */
  constructor(watch, log, { onNews, onEphemeral }, signal) {
    this.#watch = watch;
    this.#log = log;
    this.#onEphemeral = onEphemeral;
    this.#signal = signal;
    this.#poller = new Poller(async () => {
      const rest = await this.#step().catch((error) => this.#fail(error));
      if (!signal.aborted) onNews();
      return rest;
    }, signal);
  }

  get isPaused() {
    return this.#pausedAt !== undefined;
  }

  /** Whether the log has had the stream's tail within the last moments. */
  get isCurrent() {
    return performance.now() - this.#wasCurrentAt < FLOWING_MS;
  }

  /** Whether the ephemeral data that it reads is all that there is. */
  get seesAllEphemeral() {
    return (this.isCurrent && this.#pagesBehind === 0) || !spansEphemeral("-1", this.#watch.head.tail);
  }

  /** What lies past the log's end, in words. */
  get newer() {
    const { head } = this.#watch;
    if (!this.#log.last || this.#hasTail) return "";
    return head.end > this.#end ? `${amount(head.format, head.end - this.#end)} after these` : "Newer ephemeral data";
  }

  get #hasTail() {
    return (this.#log.last?.nextOffset ?? "") >= this.#watch.head.tail;
  }

  get #hasOlder() {
    return positionOf(this.#log.first?.firstOffset ?? "-1") > positionOf(this.#watch.head.start);
  }

  togglePause() {
    const end = this.#log.isFollowing ? this.#log.last?.nextOffset : undefined;
    this.#pausedAt = this.isPaused ? undefined : (end ?? this.#watch.head.tail);
    this.#poller.wake();
  }

  /** Shows the stream's last messages, and follows it. */
  goToLatest(notice = "") {
    const { format, start, tail, end } = this.#watch.head;
    const [fromByte, meanSize] = [end - PAGE_BYTES[format], positionOf(tail) / Math.max(end, 1)];
    const last = Math.min(Math.ceil(PAGE_BYTES.json / Math.max(meanSize, 1)), PAGE_MESSAGES);
    this.#latestTail = tail;
    if (format === "json") return this.goTo({ last }, "end", notice);
    return this.goTo(fromByte > positionOf(start) ? { "from-byte": fromByte } : { offset: "-1" }, "end", notice);
  }

  /**
   * @param {import("./api.js").Query} start
   * @param {import("./log.js").Target | "start" | "end"} place With "end", it follows the stream from there.
   */
  async goTo(start, place, notice = "") {
    this.#place.abort();
    const mine = (this.#place = new AbortController());
    this.#isJumping = true;
    try {
      let page = await this.#read(start);
      if (place === "end" && page.ephemeralBytes > 0 && !page.isUpToDate) {
        page = await this.#read({ offset: await skim(this.#watch.head, page.firstOffset, this.#readSignal) });
      }
      if (typeof place === "object" && place.prefix?.some((byte, at) => page.bytes[at] !== byte)) {
        throw new Error("ephemeral data has expired since the search, so search again");
      }
      const isEmpty = page.firstOffset === page.nextOffset || (page.ephemeralBytes === 0 && this.#endOf(page) === page.first);
      if (isEmpty && typeof place === "object") throw new Error("the stream has nothing there, or after it");
      // At the start of a trimmed stream the server reports the trim as a gap, of which the log's top line tells.
      const isAfterTrim = positionOf(page.firstOffset) > 0 && positionOf(page.firstOffset) <= positionOf(this.#watch.head.start);
      this.#log.reset(page, notice || (page.hasGap && !isAfterTrim ? GAP : ""), place);
      this.#wasCurrentAt = page.isUpToDate ? performance.now() : -Infinity;
      this.#pagesBehind = 0;
      if (this.isPaused) this.#pausedAt = this.#watch.head.tail;
    } catch (error) {
      if (!mine.signal.aborted) throw error;
    } finally {
      if (mine === this.#place) this.#isJumping = false;
      this.#poller.wake();
    }
  }

  get #readSignal() {
    return AbortSignal.any([this.#signal, this.#place.signal]);
  }

  /** @param {import("./api.js").Query} query */
  #read(query) {
    return readSmall(this.#watch.head, query, this.#readSignal);
  }

  /** @returns {Promise<number>} How long to rest. */
  async #step() {
    const [log, { head, state }] = [this.#log, this.#watch];
    if (state !== "Connected" || this.#isJumping) return POLL_MS;
    const { first, last } = log;
    if (this.#hasTail) this.#wasCurrentAt = performance.now();
    log.hasTail = this.#hasTail;
    log.noteScrolling();
    this.#end = last ? this.#endOf(last) : 0;
    this.#describeEdges();

    const mayRead = last && (this.#pausedAt === undefined || last.nextOffset < this.#pausedAt);
    const isFlowing = performance.now() - this.#flowedAt < FLOWING_MS && !head.closed;
    const hasRoom = log.isNearBottom || (this.isCurrent && !log.isFull);
    let rest = CATCH_UP_MS;
    if (!first) {
      await this.goToLatest();
    } else if (mayRead && log.isFollowing && this.#pagesBehind >= MAX_PAGES_BEHIND && head.tail !== this.#latestTail) {
      await this.goToLatest(SKIPPED);
    } else if (log.isNearTop && this.#hasOlder) {
      await this.#readOlder(first);
    } else if (mayRead && hasRoom && (isFlowing || last.nextOffset !== head.tail)) {
      if (await this.#readNewer(last)) rest = isFlowing || this.#hasTail ? POLL_MS : RETRY_MS;
    } else {
      rest = POLL_MS;
    }
    this.error = "";
    return rest;
  }

  /** @param {Page} first */
  async #readOlder(first) {
    const { format } = this.#watch.head;
    const [name, value] = format === "json" ? ["last", PAGE_MESSAGES] : ["from-byte", Math.max(0, first.first - PAGE_BYTES[format])];
    const page = await this.#read({ before: first.firstOffset, [name]: value });
    this.#log.prepend(page, spansEphemeral(page.firstOffset, page.nextOffset) ? LEFT_OUT : "");
  }

  /**
   * @param {Page} last
   * @returns {Promise<boolean>} Whether that was all.
   */
  async #readNewer(last) {
    const page = await this.#read({ offset: last.nextOffset });
    if (this.#pausedAt !== undefined && last.nextOffset >= this.#pausedAt) return true;
    if (this.isCurrent && page.ephemeralBytes > 0) {
      const isJson = this.#watch.head.format === "json";
      this.#onEphemeral(isJson ? messagesOf(page).filter(({ number }) => number === undefined).length : page.ephemeralBytes);
    }
    if (page.nextOffset !== last.nextOffset) this.#flowedAt = performance.now();
    if (page.isUpToDate) this.#wasCurrentAt = performance.now();
    this.#pagesBehind = page.isUpToDate || !this.#log.isFollowing ? 0 : this.#pagesBehind + 1;
    this.#log.append(page, page.hasGap ? GAP : "");
    return page.isUpToDate;
  }

  /** @param {unknown} error */
  async #fail(error) {
    try {
      if (hasCode(error, "OFFSET_TRIMMED") && this.#log.last) {
        await this.goTo({ offset: "-1" }, this.#log.isFollowing ? "end" : "start", TRIMMED);
      } else if (hasCode(error, "STALE_OFFSET")) {
        // Fails if the stream has been replaced, and so tells that from a restore.
        await this.goToLatest(RESTORED);
      } else {
        throw error;
      }
    } catch (error) {
      const isWatched = hasCode(error, "STREAM_REPLACED", "STREAM_NOT_FOUND", "STREAM_DELETED");
      if (error instanceof DOMException && error.name === "AbortError") return 0;
      this.error = isWatched ? "" : explain(error);
    }
    return RETRY_MS;
  }

  /** @param {Page} page */
  #endOf(page) {
    if (this.#watch.head.format !== "json") return positionOf(page.nextOffset);
    return page.first + messagesOf(page).filter(({ number }) => number !== undefined).length;
  }

  #describeEdges() {
    const [{ head }, { first }] = [this.#watch, this.#log];
    if (!first) return;
    const [isTrimmed, isEmpty] = [head.start !== "-1", head.end === 0 && !spansEphemeral("-1", head.tail)];
    const unit = head.format === "json" ? "message" : "byte";
    let above = isEmpty ? "Nothing has been appended yet." : "Start of the stream.";
    if (this.#hasOlder) above = `Loading what comes before ${unit} ${number(first.first)}…`;
    else if (isTrimmed) above = positionOf(first.firstOffset) < positionOf(head.start) ? "Some of this has since been trimmed." : "Earlier data has been trimmed.";
    else if (spansEphemeral("-1", first.firstOffset)) above = "No durable data comes before this. Start also shows the ephemeral messages that are kept.";
    const closed = head.closed && this.#hasTail ? `The stream is closed${head.closeReason && `: ${head.closeReason}`}.` : "";
    this.#log.setEdges(above, closed);
  }
}
