// Executes the commands from the frame's socket, one at a time. `frame.py` describes the message format.
import { destroyDevice, getDeviceLoss, selectAdapter } from "./gpu.js";
import { clearLog, describeFailure, rejectOnUncaughtError } from "./failures.js";
import * as runtime from "./runtime.js";

const commands = { ...runtime, selectAdapter };

function decodeMessage(buffer) {
  let offset = 4 + new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(buffer.slice(4, offset)));
  return { ...header, parts: header.sizes.map((size) => buffer.slice(offset, (offset += size))) };
}

function encodeMessage({ parts = [], ...fields }) {
  const header = new TextEncoder().encode(JSON.stringify({ ...fields, sizes: parts.map((part) => part.length) }));
  const message = new Uint8Array(parts.reduce((sum, part) => sum + part.length, 4 + header.length));
  new DataView(message.buffer).setUint32(0, header.length, true);
  let offset = 4;
  for (const part of [header, ...parts]) {
    message.set(part, offset);
    offset += part.length;
  }
  return message;
}

async function executeRequest(request) {
  clearLog();
  try {
    return encodeMessage((await rejectOnUncaughtError(commands[request.command](request))) ?? {});
  } catch (error) {
    return encodeMessage({ ...describeFailure(error), deviceLoss: await getDeviceLoss() });
  }
}

const socket = new WebSocket(new URL(location.search.slice(1), location.href.replace("http", "ws")));
socket.binaryType = "arraybuffer";
let previousRequest = Promise.resolve();
socket.onmessage = ({ data }) => {
  previousRequest = previousRequest.then(async () => {
    const request = decodeMessage(data);
    const reply = await executeRequest(request);
    if (!request.noReply) socket.send(reply);
  }).catch(() => socket.close());
};
socket.onclose = () => {
  destroyDevice();
  frameElement.remove();
};
