// Opens a trace in the real Perfetto UI in headless Chromium, and prints what the UI made of it as JSON.
//
//     node open.mjs TOOLS TRACE [PICTURE]
//
// TOOLS holds perfetto-ui/ and node_modules/. The page may reach nothing but the server that this script starts.

import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import path from "node:path";

import { launchBrowser } from "./browser.mjs";

const [tools, trace, picture] = process.argv.slice(2).map((argument) => path.resolve(argument));

const TIMEOUT_MS = 80_000;
const PAINT_MS = 15_000;
const WIDTH = 1300;
const HEIGHT = 800;
const CONTENT_TYPES = {
  ".css": "text/css",
  ".html": "text/html",
  ".js": "text/javascript",
  ".wasm": "application/wasm",
};

// This build of the UI opens /localtrace by itself, provided that /vizviewer_info answers.
async function contentOf(name) {
  if (name === "/vizviewer_info") return "{}";
  return readFile(name === "/localtrace" ? trace : path.join(tools, "perfetto-ui", name));
}

async function serve() {
  const server = createServer(async (request, response) => {
    const { pathname } = new URL(request.url, "http://localhost");
    const name = pathname === "/" ? "/index.html" : pathname;
    const content = await contentOf(name).catch(() => undefined);
    const type = CONTENT_TYPES[path.extname(name)] ?? "application/octet-stream";
    response.writeHead(content === undefined ? 404 : 200, { "Content-Type": type }).end(content);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return server;
}

async function openTrace(browser, origin) {
  const viewport = { width: WIDTH, height: HEIGHT };
  const context = await browser.newContext({ viewport, deviceScaleFactor: 2, serviceWorkers: "block" });
  context.setDefaultTimeout(TIMEOUT_MS);
  await context.route((url) => url.origin !== origin, (route) => route.abort());
  await context.addInitScript(() => {
    localStorage.setItem("cookieAck", "true");
    localStorage.setItem("perfettoFeatureFlags", JSON.stringify({ overviewVisible: "OVERRIDE_FALSE" }));
  });
  const page = await context.newPage();
  await page.goto(origin);
  await page.waitForSelector(".pf-track");
  return page;
}

// Runs in the page.
async function describe() {
  const { engine, workspace } = window.app.trace;
  const tree = (track) => ({ name: track.name, children: track.children.map(tree) });
  const number = async (sql) => Number((await engine.query(sql)).iter({}).get("n"));
  return {
    tracks: workspace.tracks.children.map(tree),
    slices: await number("select count(*) as n from slice"),
    rankSlices: await number("select count(*) as n from slice join process_track on slice.track_id = process_track.id"),
    arrows: await number("select count(*) as n from flow"),
    errors: await number("select count(*) as n from stats where value > 0 and severity != 'info'"),
    dialogs: [...document.querySelectorAll(".pf-modal-dialog")].map((dialog) => dialog.innerText),
  };
}

// Runs in the page.
function selectCollectives() {
  const { selection, traceInfo, workspace } = window.app.trace;
  workspace.tracks.children.filter((group) => !group.name.startsWith("rank")).forEach((group) => group.remove());
  workspace.flatTracks.forEach((track) => track.expand());
  const trackUris = workspace.flatTracks.filter((track) => /collectives/i.test(track.name)).map(({ uri }) => uri);
  const area = { start: traceInfo.start, end: traceInfo.end, trackUris };
  selection.selectArea(area, { switchToCurrentSelectionTab: false });
}

// Runs in the page.
function keepArrowsOfSelection() {
  const { flows, selection } = window.app.trace;
  const arrows = flows.selectedFlows;
  selection.clearSelection();
  flows.setConnectedFlows(arrows);
}

// The UI draws only the arrows of what is selected. Those of all kernels would hide everything else.
async function takePicture(page) {
  await page.evaluate(selectCollectives);
  await page.waitForFunction(() => window.app.trace.flows.selectedFlows.length > 0);
  await page.evaluate(keepArrowsOfSelection);
  await page.addStyleTag({ content: ".pf-sidebar { display: none }" });
  // Slices are painted some time after their tracks, and nothing says when.
  await page.waitForTimeout(PAINT_MS);
  const top = (await page.locator(".pf-topbar").boundingBox()).height;
  const last = await page.locator(".pf-track").last().boundingBox();
  await page.screenshot({ path: picture, clip: { x: 0, y: top, width: WIDTH, height: last.y + last.height - top } });
}

const server = await serve();
const browser = await launchBrowser(tools);
try {
  const page = await openTrace(browser, `http://127.0.0.1:${server.address().port}`);
  console.log(JSON.stringify(await page.evaluate(describe)));
  if (picture !== undefined) await takePicture(page);
} finally {
  await browser.close();
  server.close();
}
