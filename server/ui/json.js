// Splits and lays out JSON without parsing it, which would change 1.10 and 9007199254740993.

const [QUOTE, BACKSLASH, COMMA, OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT] = new TextEncoder().encode('"\\,[]{}');
/** The closing quote is optional, since a long message is cut. */
const TOKEN = /"[^"\\]*(?:\\.?[^"\\]*)*"?|[[\]{},:]|[^\s"[\]{},:]+/g;
const LINE_WIDTH = 64;
const MAX_INDENT = 16;

/**
 * Where each message of a valid array lies: message N is between the bytes at N and N + 1 of the result.
 * @param {Uint8Array} array
 */
export function separators(array) {
  const found = [0];
  for (let at = 1, depth = 0; at < array.length - 1; at++) {
    const byte = array[at];
    if (byte === QUOTE) {
      for (at++; at < array.length && array[at] !== QUOTE; at++) if (array[at] === BACKSLASH) at++;
    } else if (byte === OPEN_ARRAY || byte === OPEN_OBJECT) depth++;
    else if (byte === CLOSE_ARRAY || byte === CLOSE_OBJECT) depth--;
    else if (byte === COMMA && depth === 0) found.push(at);
  }
  return array.length > 2 ? [...found, array.length - 1] : found;
}

/** @typedef {{ text: string, kind: "key" | "string" | "literal" | "" }} Piece */

/**
 * The same tokens with new white space. A short array or object with none inside it stays on one line.
 * @param {string} json
 */
export function layOut(json) {
  const tokens = json.match(TOKEN) ?? [];
  /** @type {Piece[]} */
  const pieces = [];
  let [depth, isInline] = [0, false];
  const gap = () => (isInline ? " " : `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`);
  /** @param {string} text */
  const punctuate = (text) => {
    const last = pieces.at(-1);
    if (last?.kind === "") last.text += text;
    else pieces.push({ text, kind: "" });
  };

  tokens.forEach((token, index) => {
    if (opens(token)) {
      depth++;
      isInline = fitsOnLine(tokens, index);
      punctuate(isInline ? token : token + gap());
    } else if (closes(token)) {
      depth--;
      punctuate(isInline ? token : gap() + token);
      isInline = false;
    } else if (token === "," || token === ":") {
      punctuate(token + (token === "," ? gap() : " "));
    } else {
      pieces.push({ text: token, kind: tokens[index + 1] === ":" ? "key" : token[0] === '"' ? "string" : "literal" });
    }
  });
  return pieces;
}

/** @param {string} token */
const opens = (token) => token === "[" || token === "{";
/** @param {string} token */
const closes = (token) => token === "]" || token === "}";

/**
 * @param {string[]} tokens
 * @param {number} opening
 */
function fitsOnLine(tokens, opening) {
  for (let at = opening + 1, width = 0; at < tokens.length && width < LINE_WIDTH && !opens(tokens[at]); at++) {
    if (closes(tokens[at])) return true;
    width += tokens[at].length;
  }
  return false;
}
