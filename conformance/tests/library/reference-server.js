// Starts the protocol's reference server on a free port, and prints its URL.
import process from "node:process";

import { DurableStreamTestServer } from "@durable-streams/server";

const server = new DurableStreamTestServer({ host: "127.0.0.1", port: 0, longPollTimeout: 500 });
process.stdout.write(`${await server.start()}\n`);
