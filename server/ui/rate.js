// How fast the stream has grown in the last minute, and its plot.
//
// Durable data is counted from the stream's tail, so it need not be read. Ephemeral data counts only as it is read.

import { byId, setText } from "./dom.js";
import { amount } from "./format.js";

const PLOT_MS = 60_000;
const SAMPLE_MS = 1000;
/** The figure is the mean of this many samples. */
const MEAN_SAMPLES = 3;

const plot = byId("plot", SVGPathElement);

/** @typedef {{ from: number, to: number, grown: number }} Sample */
/** @param {Sample} sample */
const perSecond = ({ from, to, grown }) => (1000 * grown) / (to - from);

export class Rate {
  /** @type {Sample[]} Oldest first. */
  #samples = [];
  #sampledAt = performance.now();
  #ephemeral = 0;
  #missedAt = -Infinity;
  #head;

  /** @param {import("./api.js").Head} head */
  constructor(head) {
    this.#head = head;
  }

  /** @param {number} more */
  addEphemeral(more) {
    this.#ephemeral += more;
  }

  /** @param {import("./api.js").Head} head */
  sample(head) {
    const now = performance.now();
    if (now - this.#sampledAt < SAMPLE_MS) return;
    const grown = Math.max(head.end - this.#head.end, 0) + this.#ephemeral;
    this.#samples = [...this.#samples.filter(({ to }) => to > now - PLOT_MS), { from: this.#sampledAt, to: now, grown }];
    [this.#head, this.#sampledAt, this.#ephemeral] = [head, now, 0];
  }

  /**
   * @param {boolean} isKnown Whether the server is answering.
   * @param {boolean} isWhole Whether all ephemeral data is being counted.
   */
  draw(isKnown, isWhole) {
    if (!isWhole) this.#missedAt = performance.now();
    const recent = this.#samples.slice(-MEAN_SAMPLES);
    const grown = recent.reduce((sum, sample) => sum + sample.grown, 0);
    const peak = Math.max(0, ...this.#samples.map(perSecond));
    /** @param {number} rate */
    const inWords = (rate) => `${amount(this.#head.format, rate < 100 ? rate : Math.round(rate))}/s`;
    const hasFigure = isKnown && recent.length > 0;
    const floor = hasFigure && this.#missedAt > recent[0].from ? "≥ " : "";
    setText("rate", hasFigure ? floor + inWords(perSecond({ from: recent[0].from, to: this.#sampledAt, grown })) : "–");
    setText("peak", `1 min peak ${inWords(peak)}`);

    const { width = 0, height = 0 } = plot.ownerSVGElement?.viewBox.baseVal ?? {};
    /** @param {number} time */
    const x = (time) => (width * (1 - (this.#sampledAt - time) / PLOT_MS)).toFixed(1);
    const bars = this.#samples.filter(({ grown }) => grown > 0).map((sample) => {
      return `M${x(sample.from)} ${height}v-${Math.ceil((perSecond(sample) / peak) * height)}H${x(sample.to)}V${height}z`;
    });
    plot.setAttribute("d", bars.join(""));
  }
}
