// Keeps a decoder's `present` outputs on the GPU and feeds them back from there, as transformers.js does.

function isPresent(name) {
  return name.startsWith("present");
}

// A value for the session option `preferredOutputLocation`, which is needed before the output names are known.
export const OUTPUT_LOCATIONS = new Proxy({}, { get: (_, name) => (isPresent(String(name)) ? "gpu-buffer" : undefined) });

export function getBytes({ data }) {
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}

function isEqual(first, second) {
  const [firstBytes, secondBytes] = [getBytes(first), getBytes(second)];
  return String(first.dims) === String(second.dims) && firstBytes.every((byte, i) => byte === secondBytes[i]);
}

export class KvCache {
  #entries = new Map(); // by the name of the `past_key_values` input

  // Replaces each input that equals the previous run's output with that output's GPU buffer.
  substituteInputs(feeds) {
    for (const [name, { output, gpuBuffer }] of this.#entries) {
      if (feeds[name] && isEqual(feeds[name], output)) {
        feeds[name] = ort.Tensor.fromGpuBuffer(gpuBuffer, { dataType: output.type, dims: output.dims });
      }
    }
  }

  // Downloads the outputs that are on the GPU, and keeps their buffers until the next call.
  async storeOutputs(outputs) {
    this.release();
    for (const [name, output] of Object.entries(outputs)) {
      if (output.location !== "gpu-buffer") continue;
      this.#entries.set(name.replace("present", "past_key_values"), { output, gpuBuffer: output.gpuBuffer });
      await output.getData();
    }
  }

  release() {
    for (const { output } of this.#entries.values()) output.dispose();
    this.#entries.clear();
  }
}
