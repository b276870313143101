// Text that outlasts a reload of this tab. Where the browser forbids that, or has no room, nothing is kept.

/**
 * Servers under different prefixes of one host share the storage.
 * @param {string} name
 */
const keyOf = (name) => `tailwater ${new URL(".", document.baseURI).pathname} ${name}`;

/** @param {string} name */
export function recall(name) {
  try {
    return sessionStorage.getItem(keyOf(name)) ?? "";
  } catch {
    return "";
  }
}

/**
 * @param {string} name
 * @param {string} text Empty to forget it.
 */
export function remember(name, text) {
  try {
    sessionStorage.removeItem(keyOf(name));
    if (text) sessionStorage.setItem(keyOf(name), text);
  } catch {
    // The caller still has it, until a reload.
  }
}
