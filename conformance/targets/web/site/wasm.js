// Hooks `fetch`, so that ONNX Runtime's WebAssembly module is compiled once and not for every frame.

let instanceValues = []; // the imports and exports of the runtime's instance
let compiledModule;

const originalFetch = fetch;
globalThis.fetch = async (resource, ...options) => {
  const url = String(resource);
  if (!url.endsWith(".wasm")) return originalFetch(resource, ...options);
  const cache = parent.compiledModules;
  if (!cache.has(url)) cache.set(url, parent.WebAssembly.compileStreaming(parent.fetch(url)));
  compiledModule = await cache.get(url);
  return Object.assign(new Response(), { arrayBuffer: async () => (await originalFetch(url, ...options)).arrayBuffer() });
};

WebAssembly.instantiateStreaming = async (response, imports) => {
  await response;
  const instance = await WebAssembly.instantiate(compiledModule, imports);
  instanceValues = [instance.exports, ...Object.values(imports)].flatMap(Object.values);
  return { module: compiledModule, instance };
};

// Old builds throw a C++ exception as its address. Its message comes from `what()`, the third entry of its vtable.
export function readExceptionMessage(address) {
  try {
    const { buffer } = instanceValues.find((value) => value instanceof WebAssembly.Memory);
    const functions = instanceValues.find((value) => value instanceof WebAssembly.Table);
    const readPointer = (offset) => new DataView(buffer).getUint32(offset, true);
    const what = functions.get(readPointer(readPointer(address >>> 0) + 8));
    const bytes = new Uint8Array(buffer, what(address) >>> 0);
    return new TextDecoder().decode(bytes.slice(0, bytes.indexOf(0)));
  } catch {
    return "the runtime threw a C++ exception";
  }
}
