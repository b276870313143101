// All that the inspector reads from an offset, `<position>_<tick>_<history>`. It never makes one.
// To other clients offsets are opaque; this one ships with the server that makes them.

/**
 * How many durable bytes lie before an offset.
 * @param {string} offset
 */
export const positionOf = (offset) => (offset === "-1" ? 0 : Number(offset.split("_")[0]));

/**
 * Whether any ephemeral message was appended between two offsets.
 * @param {string} from
 * @param {string} to
 */
export const spansEphemeral = (from, to) => Number(from.split("_")[1] ?? 0) < Number(to.split("_")[1] ?? 0);
