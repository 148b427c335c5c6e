// Headless Chromium that can reach nothing but loopback. `tools` holds node_modules/.

import { execFileSync } from "node:child_process";
import { createRequire } from "node:module";
import path from "node:path";

export function launchBrowser(tools) {
  const { chromium } = createRequire(path.join(tools, "index.js"))("playwright-core");
  return chromium.launch({
    executablePath: execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
    chromiumSandbox: process.getuid() !== 0,
    args: [
      "--disable-gpu",
      "--disable-quic",
      "--no-first-run",
      "--no-proxy-server",
      "--disable-background-networking",
      "--disable-component-update",
      "--disable-sync",
      "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ],
  });
}
