// Trains the classifier of digits.tdsl, and then classifies the drawing at each movement of the pointer.
import { Module } from "./tdsl.mjs";

const SIDE = 8, PIXELS = SIDE * SIDE, DIGITS = 10;
const BATCH = 64, EPOCHS = 60;
// Each pixel of the data set counts the set bits in a 4 x 4 block of a bitmap. A digit fills its height.
const BLOCK = 4, BITMAP_SIDE = SIDE * BLOCK, DIGIT_WIDTH = 21, STROKE_WIDTH = 5.5;

async function fetchFile(name) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`cannot fetch ${name}: status ${response.status}`);
  return response;
}

function trainClassifier(module, csv) {
  const rows = csv.trim().split("\n").map((line) => line.split(",").map(Number));
  const images = module.allocateCopy(new Float32Array(rows.flatMap((row) => row.slice(0, PIXELS))));
  const labels = module.allocateCopy(new Int32Array(rows.map((row) => row[PIXELS])));
  const result = module.allocateCopy(new Uint32Array(1)); // the state's address, and then each loss
  module.callFunction("digits_state_create", result);
  const [state] = module.getView(Uint32Array, result, 1);
  for (let epoch = 0; epoch < EPOCHS; epoch++)
    for (let first = 0; first + BATCH <= rows.length; first += BATCH)
      module.callFunction("digits_train_step", state, BigInt(BATCH), images + 4 * PIXELS * first, labels + 4 * first, result);
  for (const address of [images, labels, result]) module.exports.free(address);
  return state;
}

function drawStrokes(context, strokes, lineWidth) {
  Object.assign(context, { lineWidth, lineCap: "round", lineJoin: "round" });
  context.clearRect(0, 0, context.canvas.width, context.canvas.height);
  context.beginPath();
  for (const stroke of strokes) {
    context.moveTo(...stroke[0]);
    for (const point of stroke) context.lineTo(...point);
  }
  context.stroke();
}

// Scales the strokes to the size of the data set's digits, and centers them.
function normalizeStrokes(strokes) {
  const [x, y] = [0, 1].map((axis) => {
    const coordinates = strokes.flat().map((point) => point[axis]);
    const min = Math.min(...coordinates), max = Math.max(...coordinates);
    return { center: (min + max) / 2, extent: Math.max(max - min, 1) };
  });
  const yScale = (BITMAP_SIDE - STROKE_WIDTH) / y.extent;
  const xScale = Math.min(yScale, (DIGIT_WIDTH - STROKE_WIDTH) / x.extent);
  const transform = ([u, v]) => [(u - x.center) * xScale + BITMAP_SIDE / 2, (v - y.center) * yScale + BITMAP_SIDE / 2];
  return strokes.map((stroke) => stroke.map(transform));
}

function rasterizeStrokes(strokes) {
  const context = new OffscreenCanvas(BITMAP_SIDE, BITMAP_SIDE).getContext("2d");
  drawStrokes(context, normalizeStrokes(strokes), STROKE_WIDTH);
  const { data } = context.getImageData(0, 0, BITMAP_SIDE, BITMAP_SIDE);
  const image = new Float32Array(PIXELS);
  for (let y = 0; y < BITMAP_SIDE; y++)
    for (let x = 0; x < BITMAP_SIDE; x++)
      image[Math.floor(y / BLOCK) * SIDE + Math.floor(x / BLOCK)] += data[4 * (y * BITMAP_SIDE + x) + 3] / 255;
  return image;
}

function predictDigit(module, state, image) {
  const input = module.allocateCopy(image), output = module.allocateCopy(new Float32Array(DIGITS));
  module.callFunction("digits_predict", state, input, output);
  const probabilities = [...module.getView(Float32Array, output, DIGITS)];
  for (const address of [input, output]) module.exports.free(address);
  return probabilities;
}

function addMeter(digit) {
  const label = document.createElement("label"), meter = document.createElement("meter");
  label.append(`${digit} `, meter);
  document.getElementById("probabilities").append(label);
  return meter;
}

function handleDrawing(module, state) {
  const canvas = document.getElementById("drawing");
  const meters = Array.from({ length: DIGITS }, (_, digit) => addMeter(digit));
  let strokes = [];

  function updatePage() {
    drawStrokes(canvas.getContext("2d"), strokes, 20);
    const probabilities = strokes.length ? predictDigit(module, state, rasterizeStrokes(strokes)) : [];
    meters.forEach((meter, digit) => (meter.value = probabilities[digit] ?? 0));
    document.getElementById("digit").value = strokes.length ? probabilities.indexOf(Math.max(...probabilities)) : "";
  }

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    strokes.push([[event.offsetX, event.offsetY]]);
    updatePage();
  };
  canvas.onpointermove = (event) => {
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    strokes.at(-1).push([event.offsetX, event.offsetY]);
    updatePage();
  };
  document.getElementById("clear").onclick = () => {
    strokes = [];
    updatePage();
  };
}

const status = document.getElementById("status");
try {
  const module = await Module.load(await (await fetchFile("digits.wasm")).arrayBuffer());
  const csv = await (await fetchFile("digits.csv")).text();
  const start = performance.now();
  handleDrawing(module, trainClassifier(module, csv));
  status.textContent = `Trained in this page in ${Math.round(performance.now() - start)} ms.`;
} catch (error) {
  status.textContent = `Failed: ${error.message}`;
}
