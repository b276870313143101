// How much arrived in each second of the last minute, and its plot.

import { byId, setText } from "./dom.js";
import { count, number, size } from "./format.js";

const SECONDS = 60;
/** The figure is the mean of this many. */
const MEAN_SECONDS = 3;

const plot = byId("plot", SVGPathElement);

export class Rate {
  /** Oldest first. The last is the second that is under way. */
  #amounts = Array.from({ length: SECONDS + 1 }, () => 0);
  #began = performance.now();
  #second = 0;
  #lastMiss = -Infinity;
  #isJson;

  /** @param {boolean} isJson Whether amounts are messages, rather than bytes. */
  constructor(isJson) {
    this.#isJson = isJson;
  }

  /** @param {number} amount */
  add(amount) {
    this.#advance();
    this.#amounts[SECONDS] += amount;
  }

  /** Some data went by uncounted. */
  miss() {
    this.#advance();
    this.#lastMiss = this.#second;
  }

  draw() {
    this.#advance();
    const whole = this.#amounts.slice(0, SECONDS);
    const peak = Math.max(...whole);
    const recent = whole.slice(-Math.min(MEAN_SECONDS, this.#second || 1));
    const mean = recent.reduce((sum, amount) => sum + amount) / recent.length;
    const floor = this.#second - this.#lastMiss <= 2 * MEAN_SECONDS ? "≥ " : "";
    setText("rate", `${floor}${this.#isJson ? count(mean < 100 ? mean : Math.round(mean), "message") : size(mean)}/s`);
    setText("peak", `1 min peak ${this.#isJson ? number(peak) : size(peak)}`);

    const { width = 0, height = 0 } = plot.ownerSVGElement?.viewBox.baseVal ?? {};
    const bars = whole.map((amount, index) =>
      amount > 0 ? `M${((index + 0.5) * width) / SECONDS} ${height}v-${Math.ceil((amount / peak) * height)}` : "",
    );
    plot.setAttribute("d", bars.join(""));
  }

  #advance() {
    const second = Math.floor((performance.now() - this.#began) / 1000);
    for (let step = Math.min(second - this.#second, SECONDS + 1); step > 0; step--) {
      this.#amounts.shift();
      this.#amounts.push(0);
    }
    this.#second = second;
  }
}
