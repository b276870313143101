// A server that wants credentials.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { JSON_TYPE, press, shows, streamAt, submit } from "./browser-kit.js";

const { GUARDED_URL: server, KEY, TAILWATER } = process.env;
const trusted = (path) => streamAt(server, path, JSON_TYPE, { authorization: `Bearer ${KEY}` });
const mint = (...flags) => execFileSync(TAILWATER, ["token", ...flags], { encoding: "utf8" }).trim();

const enter = (page, token) => submit(page, "#token-text", token);

export async function aKeyIsAskedForKeptAndForgotten(page) {
  const stream = trusted("secret/plans");
  await stream.create('"hidden"');
  await page.goto(stream.address);
  await enter(page, "wrong");
  await shows(page, "#token-form .error", /UNAUTHORIZED/);
  await enter(page, "ключ");
  await shows(page, "#token-form .error", /printable ASCII/);
  await enter(page, KEY);
  await shows(page, "#log pre", ['"hidden"']);
  await page.reload();
  await shows(page, "#log pre", ['"hidden"']);
  await shows(page, "dialog", []);

  await press(page, "Token…");
  await press(page, "Forget token");
  await shows(page, "#list-error", "A token is needed to list streams.");
  await shows(page, "#log pre, #streams a, dialog", []);
  assert.equal(await page.evaluate(() => sessionStorage.length + localStorage.length), 0);
}

export async function aScopedTokenIsToldWhatItLacks(page) {
  const [mine, theirs] = [trusted("users/1/inbox"), trusted("users/2/inbox")];
  await Promise.all([mine.create("1"), theirs.create("2")]);
  await page.goto(mine.address);
  await enter(page, mint("--allow", "read", "--stream", "users/1/**"));
  await shows(page, "#streams .path", ["users/1/inbox"]);
  await page.fill("#draft", "3");
  await press(page, "Append");
  await shows(page, "#append .error", /^Not allowed: .*`append` grant/);
  await press(page, "Delete…");
  await press(page, "Delete stream");
  await shows(page, "#confirm-form .error", /^Not allowed: .*`delete` grant/);
  await press(page, "Cancel");
  await press(page, "Count usage");
  await shows(page, "#usage", /^Not allowed: /);
  await page.getByRole("link", { name: "Subscriptions" }).click();
  await shows(page, "#subscriptions-error", /^Not allowed: .*`admin` grant/);
  await page.goto(theirs.address);
  await shows(page, "#stream-error", /^Not allowed: .*`read` grant/);
  await shows(page, "#log pre, dialog", []);
}

export async function anExpiredTokenIsAskedForAgain(page) {
  const stream = trusted("expiring");
  await stream.create("1");
  await page.goto(stream.address);
  await shows(page, "#token-reason", /needs one/);
  await enter(page, KEY);
  await shows(page, "#state", "Live");
  // Stored rather than typed, so that it makes no difference whether it expires before the page has loaded.
  const token = mint("--allow", "read", "--stream", "**", "--ttl", "3s");
  await page.evaluate((token) => sessionStorage.setItem(sessionStorage.key(0), token), token);
  await page.reload();
  await shows(page, "#token-reason", "The token has expired.");
  await shows(page, "#state", "Stopped");
  await enter(page, KEY);
  await stream.append("2");
  await shows(page, "#log pre", ["1", "2"]);
}
