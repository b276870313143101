// A Tailwater on loopback and SQLite, which ends when this process does.
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { join } from "node:path";
import { createInterface } from "node:readline";

/**
 * @param {number} port
 * @returns {Promise<import("./access.js").Tailwater>}
 */
export async function startLocalTailwater(port) {
  const example = join(import.meta.dirname, "..");
  const dataDir = process.env.TAILWATER_DATA_DIR || join(example, "tailwater-data");
  const secret = randomBytes(32).toString("hex");
  const [program, ...args] = process.env.TAILWATER_BIN
    ? [process.env.TAILWATER_BIN]
    : ["cargo", "run", "--release", "--manifest-path", join(example, "../../server/Cargo.toml"), "--"];
  const server = spawn(program, [...args, "serve", "--listen", `127.0.0.1:${port}`, "--data-dir", dataDir], {
    env: { ...process.env, TAILWATER_JWT_SECRET: secret },
    stdio: ["ignore", "pipe", "inherit"],
  });

  server.on("error", (error) => {
    console.error(`Cannot run ${program} (${error.message}). Install Rust, or set TAILWATER_BIN or TAILWATER_URL.`);
    process.exit(1);
  });
  server.on("exit", (status) => process.exit(status ?? 1));
  process.on("exit", () => server.kill());
  for (const signal of ["SIGTERM", "SIGHUP"]) process.on(signal, () => server.kill());
  // Ctrl-C reaches the server too, and a second signal would cut its shutdown short.
  process.on("SIGINT", () => setTimeout(() => server.kill(), 2000));

  const [greeting] = await once(createInterface(server.stdout), "line");
  return { url: greeting.match(/listening on (\S+)/)[1], secret };
}
