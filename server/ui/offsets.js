// All that the inspector knows about the inside of an offset, `<position>_<tick>_<history>`.
// To other clients offsets are opaque; this one ships with the server that makes them.

import { ApiError, read } from "./api.js";

/**
 * How many durable bytes lie before an offset.
 * @param {string} offset
 */
export function positionOf(offset) {
  return offset === "-1" ? 0 : Number(offset.split("_")[0]);
}

/**
 * @param {number} position
 * @param {string} neighbour An offset whose history token is borrowed.
 */
function offsetAt(position, neighbour) {
  return [String(position).padStart(16, "0"), "0".repeat(16), neighbour.split("_")[2]].join("_");
}

/**
 * An offset at most `bytes` before the tail of a stream that is not JSON, where `last` does not apply.
 * @param {string} path
 * @param {import("./api.js").Head} head
 * @param {number} bytes
 * @param {AbortSignal} signal
 */
export async function offsetNearTail(path, { start, tail }, bytes, signal) {
  let [low, high] = [positionOf(tail) - bytes, positionOf(tail)];
  if (low <= positionOf(start)) return start;

  /**
   * The offset after the next byte, or null if the server does not know this one.
   * @param {string} offset
   */
  async function step(offset) {
    try {
      const response = await read(path, { offset, "max-bytes": "1" }, signal);
      await response.body?.cancel();
      return response.headers.get("Stream-Next-Offset");
    } catch (error) {
      if (error instanceof ApiError && ["STALE_OFFSET", "OFFSET_TRIMMED"].includes(error.code)) return null;
      throw error;
    }
  }

  if (await step(offsetAt(low, tail))) return offsetAt(low, tail);
  // A fork or a database restart has begun a new token since then. The stream's first may still hold there.
  const first = await step("-1");
  if (first && (await step(offsetAt(low, first)))) return offsetAt(low, first);
  // Failing both, go as far back as the tail's token reaches.
  while (high - low > 1) {
    const middle = Math.floor((low + high) / 2);
    if (await step(offsetAt(middle, tail))) high = middle;
    else low = middle;
  }
  return offsetAt(high, tail);
}
