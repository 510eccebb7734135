// node draw_digits.mjs DIRECTORY [SCREENSHOT.png]
//
// Serves the built samples/browser on loopback, opens it in headless Chromium, draws each digit with the mouse, and
// checks the prediction before the button is released. It speaks the DevTools protocol over a pipe.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { basename, extname, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

const TIMEOUT_MILLISECONDS = 120_000;
const CONTENT_TYPES = { ".html": "text/html", ".mjs": "text/javascript" };
// For each digit, the x and y of each vertex of a polyline, in hundredths of the canvas.
const POLYLINES = [
  [50, 15, 35, 25, 30, 50, 35, 75, 50, 85, 65, 75, 70, 50, 65, 25, 50, 15],
  [52, 15, 50, 85],
  [32, 28, 40, 16, 55, 15, 62, 28, 55, 52, 35, 83, 72, 83],
  [32, 20, 52, 14, 63, 26, 48, 46, 68, 60, 66, 78, 50, 86, 32, 80],
  [50, 15, 28, 62, 72, 62, 58, 62, 62, 35, 55, 86],
  [68, 15, 35, 16, 33, 45, 55, 44, 67, 58, 62, 79, 48, 86, 33, 80],
  [55, 14, 40, 30, 33, 55, 37, 78, 52, 86, 68, 74, 62, 56, 36, 58],
  [30, 16, 70, 16, 58, 48, 42, 86],
  [50, 48, 34, 30, 42, 15, 60, 15, 66, 30, 50, 48, 34, 68, 42, 85, 60, 85, 66, 68, 50, 48],
  [64, 24, 50, 14, 34, 24, 36, 42, 52, 46, 64, 30, 68, 60, 62, 82, 38, 85],
];

async function serveDirectory(directory) {
  const server = createServer(async (request, response) => {
    const contents = await readFile(join(directory, basename(request.url))).catch(() => null);
    response.writeHead(contents ? 200 : 404, { "Content-Type": CONTENT_TYPES[extname(request.url)] ?? "text/plain" });
    response.end(contents);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return server;
}

class Browser {
  #resolvers = new Map();
  #lastId = 0;
  #sessionId;

  constructor(profileDirectory) {
    const options = ["--headless", "--remote-debugging-pipe", `--user-data-dir=${profileDirectory}`];
    options.push("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    if (process.getuid() === 0) options.push("--no-sandbox"); // Chromium doesn't start as root without it
    const stdio = ["ignore", "ignore", "ignore", "pipe", "pipe"];
    this.process = spawn("chromium", options, { stdio, timeout: TIMEOUT_MILLISECONDS });
    let pendingText = "";
    this.process.stdio[4].setEncoding("utf8").on("data", (text) => {
      const messages = (pendingText + text).split("\0");
      pendingText = messages.pop();
      for (const message of messages.map((json) => JSON.parse(json))) this.#resolvers.get(message.id)?.(message);
    });
    this.process.on("exit", () => this.#resolvers.forEach((resolve) => resolve({ error: "Chromium has exited" })));
  }

  async sendCommand(method, params) {
    const id = ++this.#lastId;
    this.process.stdio[3].write(`${JSON.stringify({ id, method, params, sessionId: this.#sessionId })}\0`);
    const { result, error } = await new Promise((resolve) => this.#resolvers.set(id, resolve));
    assert.equal(error, undefined);
    return result;
  }

  async openPage(url) {
    const { targetId } = await this.sendCommand("Target.createTarget", { url: "about:blank" });
    this.#sessionId = (await this.sendCommand("Target.attachToTarget", { targetId, flatten: true })).sessionId;
    await this.sendCommand("Page.navigate", { url });
  }

  async evaluateElement(id, suffix) {
    const expression = `document.getElementById("${id}")?.${suffix}`;
    return (await this.sendCommand("Runtime.evaluate", { expression, returnByValue: true })).result.value;
  }

  // `x` and `y` are in hundredths of the element.
  async sendMouseEvent(type, id, x, y) {
    const box = await this.evaluateElement(id, "getBoundingClientRect().toJSON()");
    const position = { x: box.x + (x * box.width) / 100, y: box.y + (y * box.height) / 100 };
    await this.sendCommand("Input.dispatchMouseEvent", { type, ...position, button: "left", clickCount: 1 });
  }
}

async function waitUntilTrained(browser) {
  let status;
  while (!/^(Trained|Failed)/.test((status = await browser.evaluateElement("status", "textContent")))) await sleep(100);
  assert.match(status, /^Trained/);
  console.log(status);
}

async function drawDigit(browser, polyline) {
  await browser.sendMouseEvent("mousePressed", "clear", 50, 50);
  await browser.sendMouseEvent("mouseReleased", "clear", 50, 50);
  assert.equal(await browser.evaluateElement("digit", "value"), "");
  for (let i = 0; i < polyline.length; i += 2)
    await browser.sendMouseEvent(i ? "mouseMoved" : "mousePressed", "drawing", polyline[i], polyline[i + 1]);
  const prediction = await browser.evaluateElement("digit", "value");
  await browser.sendMouseEvent("mouseReleased", "drawing", ...polyline.slice(-2));
  return prediction;
}

const [directory, screenshotPath] = process.argv.slice(2);
const server = await serveDirectory(directory);
const profileDirectory = await mkdtemp(join(tmpdir(), "tdsl-chromium-"));
const browser = new Browser(profileDirectory), exited = once(browser.process, "close");
try {
  await browser.openPage(`http://127.0.0.1:${server.address().port}/index.html`);
  await waitUntilTrained(browser);
  let predictions = "";
  for (const polyline of POLYLINES) predictions += await drawDigit(browser, polyline);
  if (screenshotPath) await writeFile(screenshotPath, (await browser.sendCommand("Page.captureScreenshot")).data, "base64");
  assert.equal(predictions, "0123456789");
  console.log(`Recognized ${predictions}`);
} finally {
  browser.process.kill();
  await exited;
  server.close();
  await rm(profileDirectory, { recursive: true, force: true, maxRetries: 5 });
}
