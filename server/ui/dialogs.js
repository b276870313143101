// The dialogs: a token, a new stream, whether to go ahead, and a whole message.

import * as api from "./api.js";
import { byId, make, save, setFormError, setText } from "./dom.js";
import { explain, sentence, size } from "./format.js";
import { credential } from "./http.js";
import { layOut } from "./json.js";

/** A larger message is shown as it was sent, since laying it out would take seconds. */
const MAX_FORMATTED_BYTES = 2 << 20;
/** A message is drawn in blocks, so that the browser lays out only those in view. They end with a line if they can. */
const BLOCK = /[^]{1,32768}(?:\n|$)|[^]{1,32768}/gu;

/**
 * Shows a dialog until its action succeeds or it is cancelled. A failure is shown in the form, which keeps what was typed.
 * @param {"token" | "create" | "confirm"} name
 * @param {() => Promise<void>} action
 * @param {() => void} [onDone] Called once the dialog has closed after a success.
 */
function ask(name, action, onDone) {
  const [dialog, form] = [byId(`${name}-dialog`, HTMLDialogElement), byId(`${name}-form`, HTMLFormElement)];
  /**
   * A request that has been sent cannot be called back, so there is nothing left to cancel.
   * @param {boolean} isBusy
   */
  const setBusy = (isBusy) => {
    form.ariaBusy = isBusy ? "true" : null;
    form.querySelector("[data-cancel]")?.toggleAttribute("disabled", isBusy);
    dialog.setAttribute("closedby", isBusy ? "none" : "closerequest");
  };
  dialog.oncancel = (event) => form.ariaBusy && event.preventDefault();
  form.reset();
  setFormError(form, "");
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    setBusy(true);
    setFormError(form, "");
    try {
      await action();
      dialog.close();
      onDone?.();
    } catch (error) {
      setFormError(form, explain(error));
    }
    setBusy(false);
  };
  dialog.showModal();
}

document.querySelectorAll("dialog").forEach((dialog) => {
  dialog.querySelector("[data-cancel]")?.addEventListener("click", () => dialog.close());
});

/**
 * @param {{ verb: string, path: string, effect: string }} question
 * @param {(reason: string) => Promise<void>} action
 * @param {() => void} onDone
 */
export function askToConfirm({ verb, path, effect }, action, onDone) {
  setText("confirm-title", `${verb} this stream?`);
  setText("confirm-path", path);
  setText("confirm-effect", effect);
  setText("confirm", `${verb} stream`);
  byId("confirm-reason-field", HTMLElement).hidden = verb !== "Close";
  ask("confirm", () => action(byId("confirm-reason", HTMLInputElement).value), onDone);
}

/**
 * @param {import("./pages.js").Message} message
 * @param {boolean} isFormatted
 */
export function showMessage({ bytes, number }, isFormatted) {
  const [dialog, body] = [byId("message-dialog", HTMLDialogElement), byId("message-body", HTMLElement)];
  const sent = new TextDecoder().decode(bytes);
  const text = isFormatted && bytes.length <= MAX_FORMATTED_BYTES ? layOut(sent).map(({ text }) => text).join("") : sent;
  setText("message-title", `${number === undefined ? "Ephemeral message" : `Message #${number}`}, ${size(bytes.length)}`);
  body.replaceChildren(...(text.match(BLOCK) ?? []).map((block) => make("pre", "", block)));
  byId("message-save", HTMLElement).onclick = () => save(`message-${number ?? "ephemeral"}.json`, new Blob([bytes]));
  dialog.onclose = () => dialog.open || body.replaceChildren();
  dialog.showModal();
  body.scrollTop = 0;
}

/** @param {(path: string) => void} onCreated */
export function askToCreate(onCreated) {
  const path = byId("create-path", HTMLInputElement);
  const create = async () => {
    const isNew = await api.create(path.value, {
      contentType: byId("create-type", HTMLInputElement).value,
      mode: byId("create-mode", HTMLSelectElement).value,
      ttl: byId("create-ttl", HTMLInputElement).value,
    });
    if (!isNew) throw new Error("this stream already exists, with these settings");
  };
  ask("create", create, () => onCreated(path.value));
}

/**
 * Asks for a token when the server wants one, and when the button is pressed.
 * @param {() => void} onChanged
 */
export function offerToken(onChanged) {
  const [dialog, input] = [byId("token-dialog", HTMLDialogElement), byId("token-text", HTMLInputElement)];
  const forget = byId("token-forget", HTMLButtonElement);
  /** Reads go on in the background, and must not ask again and again. @type {string | undefined} */
  let askedAbout;

  /** @param {string} token */
  function use(token) {
    credential.set(token);
    askedAbout = token ? undefined : "";
    // Refusals of the token before this one no longer hold.
    document.querySelectorAll("form").forEach((form) => setFormError(form, ""));
    onChanged();
  }

  /** @param {string} reason */
  function open(reason) {
    if (dialog.open) return;
    setText("token-reason", reason);
    forget.hidden = !credential.token;
    ask("token", async () => {
      const token = input.value.trim().replace(/^Bearer +/i, "");
      await api.checkToken(token);
      use(token);
    });
  }

  credential.onNeeded = (reason, isWrite) => {
    const { token } = credential;
    if (!isWrite && askedAbout === token) return;
    askedAbout = token;
    open(token ? sentence(reason) : "The server needs one for this.");
  };
  byId("token", HTMLButtonElement).onclick = () =>
    open(credential.token ? "One is in use. Another may take its place." : "None is in use.");
  forget.onclick = () => {
    dialog.close();
    use("");
  };
  dialog.onclose = () => dialog.open || (input.value = "");
}
