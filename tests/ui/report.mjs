// Opens a page of `report --html`, and prints what the browser made of it as JSON.
//
//     node report.mjs TOOLS PAGE [PICTURE]

import path from "node:path";
import { pathToFileURL } from "node:url";

import { launchBrowser } from "./browser.mjs";

const [tools, file, picture] = process.argv.slice(2).map((argument) => path.resolve(argument));

// Runs in the page.
function describe() {
  const cells = [...document.querySelectorAll("#heat .band b")];
  const lightness = (cell) => Number(getComputedStyle(cell).backgroundColor.match(/[0-9.]+/)[0]);
  const textOf = (selector) => document.querySelector(selector).innerText;
  return {
    title: textOf("h1"),
    text: textOf("body"),
    bars: textOf("#breakdown .bars"),
    waiting: textOf("#waiting"),
    cells: cells.length,
    smallestCell: Math.min(...cells.map((cell) => cell.getBoundingClientRect().width)),
    hottest: cells.reduce((a, b) => (lightness(b) < lightness(a) ? b : a)).title,
    overflows: document.documentElement.scrollWidth > innerWidth,
    foreignElements: document.querySelectorAll("img, script, iframe, link").length,
  };
}

const browser = await launchBrowser(tools);
try {
  const page = await browser.newPage({ viewport: { width: 1280, height: 800 } });
  let requests = 0;
  page.on("request", () => (requests += 1));
  await page.goto(pathToFileURL(file).href);
  console.log(JSON.stringify({ ...(await page.evaluate(describe)), requests }));
  if (picture !== undefined) await page.screenshot({ path: picture, fullPage: true });
} finally {
  await browser.close();
}
