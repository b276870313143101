// The subscriptions, and how far one of them has got in each of its streams.

import * as api from "./api.js";
import { byId, make, setText } from "./dom.js";
import { clockTime, explain, size } from "./format.js";
import { linkTo } from "./list.js";
import { positionOf } from "./offsets.js";
import { Poller } from "./poller.js";

/** @typedef {string | { text: string, href: string }} Cell */
/** @typedef {{ head: string[], rows: Cell[][], summary: string, next: string | null }} Sheet */

const REFRESH_MS = 3000;
export const SUBSCRIPTIONS_LINK = "#?subscriptions";

const table = byId("subscription-table", HTMLTableElement);
const [firstButton, nextButton] = [byId("subscriptions-first", HTMLButtonElement), byId("subscriptions-next", HTMLButtonElement)];

/** @param {api.Subscription} subscription */
function statusOf({ status, holder, last_error, next_attempt_at }) {
  const retry = next_attempt_at && `next try at ${clockTime(next_attempt_at)}`;
  return [status, holder && `held by ${holder}`, status === "failed" && last_error, retry].filter(Boolean).join(" · ");
}

/**
 * @param {string} after
 * @param {AbortSignal} signal
 * @returns {Promise<Sheet>}
 */
async function allOfThem(after, signal) {
  const { subscriptions, next } = await api.subscriptions(after, signal);
  const rows = subscriptions.map((one) => [
    { text: one.id, href: `${SUBSCRIPTIONS_LINK}=${encodeURIComponent(one.id)}` },
    one.pattern ?? "named streams",
    one.wake_stream ? { text: one.wake_stream, href: linkTo(one.wake_stream) } : (one.webhook?.url ?? ""),
    statusOf(one),
  ]);
  const summary = rows.length > 0 ? "" : after || next ? "None on this page." : "There are no subscriptions to show.";
  return { head: ["Id", "Watches", "Wakes", "Status"], rows, summary, next };
}

/**
 * @param {string} id
 * @param {string} from
 * @param {AbortSignal} signal
 * @returns {Promise<Sheet>}
 */
async function oneOfThem(id, from, signal) {
  const subscription = await api.subscription(id, from, signal);
  const rows = subscription.streams.map(({ path, acked_offset, tail_offset, has_pending }) => [
    { text: path, href: linkTo(path) },
    has_pending ? `${size(positionOf(tail_offset) - positionOf(acked_offset))} pending` : "up to date",
    acked_offset,
  ]);
  const summary = `${subscription.type} · ${statusOf(subscription)}`;
  return { head: ["Stream", "Work", "Acknowledged offset"], rows, summary, next: subscription.streams_next };
}

/** @param {Cell} cell */
const cellOf = (cell) => make("td", "", typeof cell === "string" ? cell : Object.assign(make("a", "", cell.text), { href: cell.href }));

export class SubscriptionsView {
  #life = new AbortController();
  #bookmark = "";
  #drawn = "";

  /** @param {string} id Empty for the list of them all. */
  constructor(id) {
    const { signal } = this.#life;
    setText("subscriptions-title", id ? `Subscription ${id}` : "Subscriptions");
    this.#draw(undefined, "");
    const poller = new Poller(async () => {
      try {
        this.#draw(await (id ? oneOfThem(id, this.#bookmark, signal) : allOfThem(this.#bookmark, signal)), "");
      } catch (error) {
        if (!signal.aborted) this.#draw(undefined, explain(error));
      }
      return REFRESH_MS;
    }, signal);
    for (const button of [firstButton, nextButton]) {
      button.onclick = () => {
        this.#bookmark = button.value;
        byId("subscriptions-title", HTMLElement).focus();
        poller.wake();
      };
    }
  }

  leave() {
    this.#life.abort();
  }

  /**
   * @param {Sheet | undefined} sheet
   * @param {string} error
   */
  #draw(sheet, error) {
    const { head = [], rows = [], summary = "", next = null } = sheet ?? {};
    setText("subscriptions-error", error);
    setText("subscriptions-summary", summary);
    [firstButton.hidden, nextButton.hidden, nextButton.value] = [!this.#bookmark, next === null, next ?? ""];
    // Drawing again would take the focus and the selection.
    if (this.#drawn === (this.#drawn = JSON.stringify(rows))) return;
    const focused = table.querySelector("a:focus")?.getAttribute("href");
    const titles = make("tr", "", ...head.map((title) => make("th", "", title)));
    table.replaceChildren(...(rows.length > 0 ? [titles] : []), ...rows.map((row) => make("tr", "", ...row.map(cellOf))));
    [...table.querySelectorAll("a")].find((link) => link.getAttribute("href") === focused)?.focus();
  }
}
