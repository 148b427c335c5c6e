// Follows the address that `npu-trace open` has printed, in headless Chromium, and prints what the UI shows as JSON.
//
//     node link.mjs TOOLS ADDRESS [--site PORT] [--picture FILE]
//
// With --site, the UI in TOOLS is also served on that port as another origin, with the public UI's rule: of loopback,
// it may read only port 9001.

import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import path from "node:path";
import { parseArgs } from "node:util";

import { launchBrowser } from "./browser.mjs";

const options = { site: { type: "string" }, picture: { type: "string" } };
const { values, positionals } = parseArgs({ options, allowPositionals: true });
const tools = path.resolve(positionals[0]);
const address = positionals[1];

const TIMEOUT_MS = 80_000;
const PAINT_MS = 10_000;
const SITE_POLICY = "connect-src 'self' http://127.0.0.1:9001 blob: data:";
const CONTENT_TYPES = { ".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".wasm": "application/wasm" };

async function serveSite(port) {
  const server = createServer(async (request, response) => {
    const { pathname } = new URL(request.url, "http://localhost");
    const name = pathname === "/" ? "/index.html" : pathname;
    const content = await readFile(path.join(tools, "perfetto-ui", name)).catch(() => undefined);
    const type = CONTENT_TYPES[path.extname(name)] ?? "application/octet-stream";
    const headers = { "Content-Type": type, "Content-Security-Policy": SITE_POLICY };
    response.writeHead(content === undefined ? 404 : 200, headers).end(content);
  });
  await once(server.listen(port, "127.0.0.1"), "listening");
  return server;
}

// Runs in the page.
function hasFollowedLink() {
  const trace = window.app?.trace;
  return trace !== undefined && !window.app.isLoadingTrace && document.querySelector(".pf-track") !== null;
}

// Runs in the page.
async function describe() {
  const { engine, timeline, tracks, workspace } = window.app.trace;
  const column = async (sql) => {
    const texts = [];
    for (const row = (await engine.query(sql)).iter({}); row.valid(); row.next()) texts.push(String(row.get("x")));
    return texts;
  };
  const pinned = [];
  for (const { name, uri } of workspace.pinnedTracks) {
    const slices = tracks.getTrack(uri).renderer.getDataset().query();
    pinned.push({ name, slices: await column(`select name as x from (${slices}) order by ts`) });
  }
  const visible = timeline.visibleWindow.toTimeSpan();
  return {
    pinned,
    // Nanoseconds since the epoch are too large for JSON's numbers.
    visible: [String(visible.start), String(visible.end)],
    groups: workspace.tracks.children.map((group) => group.name),
    expanded: workspace.tracks.children.filter((group) => group.expanded).map((group) => group.name),
    dialogs: [...document.querySelectorAll(".pf-modal-dialog")].map((dialog) => dialog.innerText),
  };
}

const site = values.site === undefined ? undefined : await serveSite(Number(values.site));
const browser = await launchBrowser(tools);
try {
  const context = await browser.newContext({ viewport: { width: 1500, height: 950 } });
  context.setDefaultTimeout(TIMEOUT_MS);
  await context.addInitScript(() => localStorage.setItem("cookieAck", "true"));
  const page = await context.newPage();
  const origins = new Set();
  await context.route((url) => url.hostname !== "127.0.0.1", (route) => {
    origins.add(new URL(route.request().url()).origin);
    return route.abort();
  });
  await page.goto(address);
  await page.waitForFunction(hasFollowedLink);
  // Slices are painted some time after their tracks, and nothing says when.
  if (values.picture !== undefined) await page.waitForTimeout(PAINT_MS);
  console.log(JSON.stringify({ ...(await page.evaluate(describe)), otherHosts: [...origins] }));
  if (values.picture !== undefined) await page.screenshot({ path: values.picture });
} finally {
  await browser.close();
  site?.close();
}
