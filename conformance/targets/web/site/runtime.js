// The commands that call onnxruntime-web.
import { getPlacementLog, log } from "./failures.js";
import { runInErrorScopes, waitForPendingWork } from "./gpu.js";
import { getBytes, KvCache, OUTPUT_LOCATIONS } from "./kv_cache.js";

// Builds differ in the array type that they take for float16.
const ARRAY_TYPES = {
  float16: [globalThis.Float16Array ?? Uint16Array, Uint16Array],
  float32: [Float32Array],
  float64: [Float64Array],
  int8: [Int8Array],
  int16: [Int16Array],
  int32: [Int32Array],
  int64: [BigInt64Array],
  uint16: [Uint16Array],
  uint32: [Uint32Array],
  uint64: [BigUint64Array],
};
const LOG_VERBOSE = 0; // the only level at which a session logs its node placement
const LOG_WARNING = 2;

const sessions = new Map();
const externalFileData = new Map();
const kernelEvents = []; // JSEP reports GPU times by callback, not in the session's trace
let settings;

function recordKernelEvent({ kernelName, kernelType, startTime, endTime }) {
  const times = { ts: startTime / 1000, dur: (endTime - startTime) / 1000 };
  kernelEvents.push({ cat: "Kernel", ph: "X", name: kernelName, pid: 0, tid: 0, ...times, args: { op_name: kernelType } });
}

async function takeKernelEvents() {
  await waitForPendingWork(); // the timestamps are read back after the outputs
  return kernelEvents.splice(0);
}

export async function startRuntime(request) {
  settings = request;
  parent.progress.target = request.label;
  await new Promise((onload, reject) => {
    const onerror = () => reject(new Error(`${request.bundle} did not load`));
    document.head.append(Object.assign(document.createElement("script"), { src: request.bundle, onload, onerror }));
  });
  ort.env.wasm.numThreads = 1;
  ort.env.wasm.wasmPaths = new URL(".", location.href).href;
  if (request.enableProfiling) ort.env.webgpu.profiling = { mode: "default", ondata: recordKernelEvent };
  return { version: ort.env.versions?.web ?? "" };
}

export function storeExternalFile({ location, parts }) {
  externalFileData.set(location, new Uint8Array(parts[0]));
}

// Each option is given both to the JavaScript API and as a configuration entry. `builds.py` checks that one applies.
function getWebGpuOptions() {
  const options = Object.entries(settings.providerOptions);
  const toApiValue = (name, text) => (name.startsWith("enable") && ["0", "1"].includes(text) ? text === "1" : text);
  const apiOptions = Object.fromEntries(options.map(([name, text]) => [name, toApiValue(name, text)]));
  return {
    executionProviders: [{ ...apiOptions, name: "webgpu" }],
    extra: Object.fromEntries(options.map(([name, text]) => [`ep.webgpuexecutionprovider.${name}`, text])),
    ...(settings.keepKvCacheOnGpu && { preferredOutputLocation: OUTPUT_LOCATIONS }),
  };
}

export async function createSession({ sessionId, optimizationLevel, useCpu, logPlacement, requireGpu, externalFiles, parts }) {
  const options = {
    ...(useCpu ? { executionProviders: ["wasm"] } : getWebGpuOptions()),
    externalData: externalFiles.map((path) => ({ path, data: externalFileData.get(path) })),
    graphOptimizationLevel: optimizationLevel,
    enableProfiling: settings.enableProfiling,
    logSeverityLevel: logPlacement ? LOG_VERBOSE : LOG_WARNING,
  };
  if (requireGpu) options.extra["session.disable_cpu_ep_fallback"] = "1";
  externalFileData.clear();
  if (settings.enableProfiling) await takeKernelEvents(); // those of earlier sessions
  const session = await ort.InferenceSession.create(new Uint8Array(parts[0]), options);
  sessions.set(sessionId, { session, kvCache: new KvCache() });
  return { placement: getPlacementLog() };
}

function createTensor({ type, dims }, buffer) {
  const [PreferredArray, FallbackArray = PreferredArray] = ARRAY_TYPES[type] ?? [Uint8Array];
  try {
    return new ort.Tensor(type, new PreferredArray(buffer), dims);
  } catch {
    return new ort.Tensor(type, new FallbackArray(buffer), dims);
  }
}

export async function runSession({ sessionId, inputs, parts }) {
  parent.progress.runs++;
  const { session, kvCache } = sessions.get(sessionId);
  const feeds = Object.fromEntries(inputs.map((input, i) => [input.name, createTensor(input, parts[i])]));
  kvCache.substituteInputs(feeds);
  let milliseconds;
  const outputs = await runInErrorScopes(async () => {
    const startTime = performance.now();
    const results = await session.run(feeds);
    milliseconds = performance.now() - startTime;
    await kvCache.storeOutputs(results);
    return session.outputNames.map((name) => results[name]);
  });
  return { milliseconds, outputs: outputs.map(({ type, dims }) => ({ type, dims })), parts: outputs.map(getBytes) };
}

export async function endProfiling({ sessionId }) {
  const events = await takeKernelEvents();
  sessions.get(sessionId).session.endProfiling();
  return { kernelEvents: events, trace: log.filter((line) => /^([[\]]$|\{)/.test(line)).join("\n") };
}

export async function releaseSession({ sessionId }) {
  const entry = sessions.get(sessionId);
  sessions.delete(sessionId);
  entry?.kvCache.release();
  await entry?.session.release();
}
