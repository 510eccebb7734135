// node time_wasm.mjs MODULE.wasm SYMBOL OUTPUT RESULT_BYTES INPUT...
//
// Times a function that takes tensors of fixed shapes and returns one. Each INPUT is a file with a tensor's bytes, and
// OUTPUT receives the result's. Prints the least time of a call, in milliseconds.
import { readFileSync, writeFileSync } from "node:fs";
import { Module } from "../samples/browser/tdsl.mjs";

const DURATION_MILLISECONDS = 2000; // V8 needs a part of it to replace its baseline code

const [path, symbol, outputPath, resultBytes, ...inputPaths] = process.argv.slice(2);
const module = await Module.load(readFileSync(path));
const inputs = inputPaths.map((inputPath) => module.allocateCopy(new Uint8Array(readFileSync(inputPath))));
const result = module.allocateCopy(new Uint8Array(Number(resultBytes)));
let minTime = Infinity;
for (const end = performance.now() + DURATION_MILLISECONDS; performance.now() < end; ) {
  const start = performance.now();
  module.callFunction(symbol, ...inputs, result);
  minTime = Math.min(minTime, performance.now() - start);
}
writeFileSync(outputPath, module.getView(Uint8Array, result, Number(resultBytes)));
console.log(minTime);
