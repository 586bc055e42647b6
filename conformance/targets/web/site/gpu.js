// Selects the adapter, and hooks the WebGPU API to detect the errors that the runtime reports late or not at all.

const ADAPTER_REQUESTS = [
  { powerPreference: "high-performance" },
  { powerPreference: "low-power" },
  { forceFallbackAdapter: true },
];
const ERROR_FILTERS = ["validation", "out-of-memory", "internal"];

let device;
let deviceLossMessage = "";
const errorsByModule = new WeakMap();
const modulesByPipeline = new WeakMap();
const usedModules = new Set();

// Replaces a method with `hook(callOriginal, ...arguments)`.
function hookMethod(type, method, hook) {
  const original = type.prototype[method];
  type.prototype[method] = function (...args) {
    return hook.call(this, (...newArgs) => original.apply(this, newArgs.length ? newArgs : args), ...args);
  };
}

function getAdapterName({ vendor, architecture, description }) {
  return [description, vendor, architecture].filter(Boolean).join(", ");
}

function getBrowserName() {
  for (const [token, name] of [["Firefox", "Firefox"], ["Edg", "Edge"], ["Chrome", "Chromium"], ["Version", "Safari"]]) {
    const version = navigator.userAgent.match(`${token}/(\\d+)`)?.[1];
    if (version) return `${name} ${version}`;
  }
  return navigator.userAgent;
}

export async function selectAdapter({ nameFilter, hideExperimental }) {
  const names = new Set();
  for (const request of navigator.gpu ? ADAPTER_REQUESTS : []) {
    const adapter = await navigator.gpu.requestAdapter(request);
    if (!adapter) continue;
    const name = getAdapterName(adapter.info);
    if (name.toLowerCase().includes(nameFilter.toLowerCase())) {
      installHooks(request);
      if (hideExperimental) hideExperimentalFeatures();
      parent.progress.adapter = name || "unnamed";
      const isFallback = Boolean(adapter.info.isFallbackAdapter);
      return { adapter: name, isFallback, features: [...adapter.features].sort(), browser: getBrowserName() };
    }
    names.add(name);
  }
  if (names.size) throw new Error(`no adapter matches '${nameFilter}'; the browser has: ${[...names].join("; ")}`);
  throw new Error(`${getBrowserName()} offers no WebGPU adapter; update it or its GPU driver, or try another --browser`);
}

// `--enable-unsafe-webgpu` adds features that select kernels which a stock browser never runs.
function hideExperimentalFeatures() {
  const { get } = Object.getOwnPropertyDescriptor(GPUAdapter.prototype, "features");
  Object.defineProperty(GPUAdapter.prototype, "features", {
    get() {
      return new Set([...get.call(this)].filter((name) => !name.startsWith("chromium-experimental-")));
    },
  });
}

// Firefox completes a read-back on a 100 ms timer, or when work is submitted. Empty submissions avoid the wait.
function pollWhilePending(promise) {
  const timer = setInterval(() => device.queue.submit([]), 1);
  return promise.finally(() => clearInterval(timer));
}

function installHooks(adapterRequest) {
  hookMethod(GPU, "requestAdapter", (original) => original(adapterRequest));
  if (getBrowserName().startsWith("Firefox")) {
    hookMethod(GPUBuffer, "mapAsync", (original) => pollWhilePending(original()));
    hookMethod(GPUQueue, "onSubmittedWorkDone", (original) => pollWhilePending(original()));
  }
  // Browsers have removed this method, which builds of 2024 call.
  GPUAdapter.prototype.requestAdapterInfo ??= async function () {
    return this.info;
  };
  hookMethod(GPUAdapter, "requestDevice", async (original) => {
    device = await original();
    device.lost.then(({ reason, message }) => {
      if (reason !== "destroyed") deviceLossMessage = message || reason;
    });
    return device;
  });
  hookMethod(GPUDevice, "createShaderModule", function (original, { code }) {
    if (!this.features.has("shader-f16") && /\bf16\b/.test(code.replace(/\/\/.*/g, ""))) {
      throw new Error("the adapter does not support shader-f16");
    }
    // Not `getCompilationInfo()`, whose promise sometimes never settles in Chromium.
    this.pushErrorScope("validation");
    const module = original();
    errorsByModule.set(module, this.popErrorScope().catch(() => null));
    usedModules.add(module);
    return module;
  });
  // A pipeline that failed to compile stays in the runtime's cache, and later runs use it again.
  hookMethod(GPUDevice, "createComputePipeline", (original, { compute }) => {
    const pipeline = original();
    modulesByPipeline.set(pipeline, compute.module);
    return pipeline;
  });
  hookMethod(GPUComputePassEncoder, "setPipeline", (original, pipeline) => {
    if (modulesByPipeline.has(pipeline)) usedModules.add(modulesByPipeline.get(pipeline));
    original();
  });
}

export async function waitForPendingWork() {
  await device?.queue.onSubmittedWorkDone();
}

export function destroyDevice() {
  device?.destroy();
}

async function getCompilerMessage() {
  for (const module of usedModules) {
    const error = await errorsByModule.get(module);
    if (!error) continue;
    // Only Chromium puts the compiler's diagnostic into the error.
    let diagnostic = error.message.match(/error: (.*)/)?.[1];
    if (!/^(Chromium|Edge)/.test(getBrowserName())) {
      diagnostic = (await module.getCompilationInfo()).messages.find(({ type }) => type === "error")?.message;
    }
    return `WGSL does not compile: ${diagnostic ?? error.message}`;
  }
}

// Awaits `operation()`. Throws the first WebGPU error that it caused, in preference to the runtime's own exception.
export async function runInErrorScopes(operation) {
  const scopedDevice = device;
  if (!scopedDevice) return operation();
  usedModules.clear();
  for (const filter of ERROR_FILTERS) scopedDevice.pushErrorScope(filter);
  const [result] = await Promise.allSettled([operation()]);
  const error = (await Promise.all(ERROR_FILTERS.map(() => scopedDevice.popErrorScope()))).find(Boolean);
  if (deviceLossMessage) throw new Error(deviceLossMessage);
  if (result.reason instanceof WebAssembly.RuntimeError) throw result.reason;
  const message = (await getCompilerMessage()) ?? (error && `WebGPU validation failed: ${error.message.split("\n")[0]}`);
  if (message) throw new Error(message);
  if (result.status === "rejected") throw result.reason;
  return result.value;
}

// Why the device was lost, or "". `device.lost` can resolve shortly after the errors that the loss causes.
export async function getDeviceLoss() {
  await waitForPendingWork().catch(() => new Promise((resolve) => setTimeout(resolve, 200)));
  return deviceLossMessage;
}
