// The questions: a token, a new stream, and whether to go ahead.

import * as api from "./api.js";
import { byId, onSubmit, setFormError, setText } from "./dom.js";
import { sentence } from "./format.js";

/**
 * Shows a dialog until its action succeeds or it is cancelled.
 * @param {"token" | "create" | "confirm"} name
 * @param {() => Promise<void>} action
 */
function ask(name, action) {
  const [dialog, form] = [byId(`${name}-dialog`, HTMLDialogElement), byId(`${name}-form`, HTMLFormElement)];
  form.reset();
  setFormError(form, "");
  onSubmit(form, async () => {
    await action();
    dialog.close();
  });
  dialog.showModal();
}

document.querySelectorAll("dialog").forEach((dialog) => {
  dialog.querySelector("[data-cancel]")?.addEventListener("click", () => dialog.close());
});

/**
 * @param {{ verb: string, path: string, effect: string }} question
 * @param {() => Promise<void>} action
 */
export function askToConfirm({ verb, path, effect }, action) {
  setText("confirm-title", `${verb} this stream?`);
  setText("confirm-path", path);
  setText("confirm-effect", effect);
  setText("confirm", `${verb} stream`);
  ask("confirm", action);
}

/** @param {(path: string) => void} onCreated */
export function askToCreate(onCreated) {
  ask("create", async () => {
    const path = byId("create-path", HTMLInputElement).value;
    const isNew = await api.create(path, {
      contentType: byId("create-type", HTMLInputElement).value,
      mode: byId("create-mode", HTMLSelectElement).value,
      ttl: byId("create-ttl", HTMLInputElement).value,
    });
    if (!isNew) throw new Error("this stream already exists, with these settings");
    onCreated(path);
  });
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
    api.credential.set(token);
    askedAbout = token ? undefined : "";
    // Refusals of the token before this one no longer hold.
    document.querySelectorAll("form").forEach((form) => setFormError(form, ""));
    onChanged();
  }

  /** @param {string} reason */
  function open(reason) {
    if (dialog.open) return;
    setText("token-reason", reason);
    forget.hidden = !api.credential.token;
    ask("token", async () => {
      const token = input.value.trim().replace(/^Bearer +/i, "");
      await api.checkToken(token);
      use(token);
    });
  }

  api.credential.onNeeded = (reason, isWrite) => {
    const { token } = api.credential;
    if (!isWrite && askedAbout === token) return;
    askedAbout = token;
    open(token ? sentence(reason) : "The server needs one for this.");
  };
  byId("token", HTMLButtonElement).onclick = () =>
    open(api.credential.token ? "One is in use. Another may take its place." : "None is in use.");
  forget.onclick = () => {
    dialog.close();
    use("");
  };
  dialog.onclose = () => dialog.open || (input.value = "");
}
