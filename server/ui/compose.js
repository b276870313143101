// The form that appends. Each stream has its own draft, refusal and request, whichever stream is open.

import * as api from "./api.js";
import { byId, setFormError } from "./dom.js";
import { explain, parseHex } from "./format.js";
import * as session from "./session.js";

/** @typedef {{ text: string, encoding: string, mode: string, error: string, streamId: string, isSending: boolean }} Draft */

const PROMPTS = {
  json: "A JSON message, or an array of several. Ctrl+Enter appends.",
  lines: "A line of JSON. A line break is added. Ctrl+Enter appends.",
  text: "Text, sent as typed. Ctrl+Enter appends.",
  binary: "Bytes, such as 00 ff 1a. Ctrl+Enter appends.",
};

export const box = byId("draft", HTMLTextAreaElement);
const form = byId("append", HTMLFormElement);
const [encoding, mode] = [byId("draft-encoding", HTMLSelectElement), byId("draft-mode", HTMLSelectElement)];

/** @type {Map<string, Draft>} */
const drafts = new Map();
/** @type {Draft | undefined} */
let shown;

/** @param {Draft} draft */
function show(draft) {
  if (draft !== shown) return;
  if (box.value !== draft.text) box.value = draft.text;
  [encoding.value, mode.value, form.ariaBusy] = [draft.encoding, draft.mode, draft.isSending ? "true" : null];
  setFormError(form, draft.error);
}

/** Refusals of an earlier token no longer hold. */
export function forgetRefusals() {
  drafts.forEach((draft) => (draft.error = ""));
}

/**
 * @param {api.Head} stream
 * @param {() => void} onAppended
 */
export function composeFor(stream, onAppended) {
  const [key, isLines] = [`draft ${stream.path}`, api.isLinesOfJson(stream.contentType)];
  const draft = drafts.get(key) ?? { text: session.recall(key), encoding: "hex", mode: "", error: "", streamId: "", isSending: false };
  drafts.set(key, (shown = draft));
  // The text suits a stream that has been created again, but the old one's refusal does not.
  if (draft.streamId !== stream.id) Object.assign(draft, { error: "", streamId: stream.id });
  box.placeholder = PROMPTS[isLines ? "lines" : stream.format];
  encoding.hidden = stream.format !== "binary";
  show(draft);

  form.oninput = () => {
    Object.assign(draft, { text: box.value, encoding: encoding.value, mode: mode.value });
    session.remember(key, draft.text);
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (draft.isSending) return;
    const { text } = Object.assign(draft, { error: "", isSending: true });
    show(draft);
    try {
      const isHex = stream.format === "binary" && draft.encoding === "hex";
      await api.append(stream, isHex ? parseHex(text) : isLines ? text.replace(/\n?$/, "\n") : text, draft.mode);
      if (draft.text === text) session.remember(key, (draft.text = ""));
      onAppended();
    } catch (error) {
      draft.error = explain(error);
    }
    draft.isSending = false;
    show(draft);
  };
}

box.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
