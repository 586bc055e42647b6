// Captures the runtime's log and exceptions. This must load first, because the runtime binds `console` as it loads.
import { readExceptionMessage } from "./wasm.js";

export const log = [];

export function clearLog() {
  log.length = 0;
}

export function getPlacementLog() {
  return log.filter((line) => line.includes("VerifyEachNodeIsAssignedToAnEp"));
}

for (const level of ["debug", "log", "info", "warn", "error"]) {
  console[level] = (...values) => log.push(values.join(" ").replace(/\x1b\[[\d;]*m/g, ""));
}

// An exception from a resumed WebAssembly stack reaches no caller, and the call's promise never settles.
let rejectCurrentCommand = () => {};
class UncaughtError {
  constructor(cause) {
    this.cause = cause;
  }
}
addEventListener("error", (event) => rejectCurrentCommand(new UncaughtError(event.error ?? event.message)));
addEventListener("unhandledrejection", (event) => rejectCurrentCommand(new UncaughtError(event.reason)));

export function rejectOnUncaughtError(promise) {
  return new Promise((resolve, reject) => {
    rejectCurrentCommand = reject;
    Promise.resolve(promise).then(resolve, reject);
  });
}

// `fatal` means that the runtime's state may be corrupt.
export function describeFailure(thrown) {
  const error = thrown instanceof UncaughtError ? thrown.cause : thrown;
  const fatal = thrown instanceof UncaughtError || error instanceof WebAssembly.RuntimeError;
  const loggedError = log.find((line) => line.includes("[E:onnxruntime"))?.replace(/^.*?\] /, "");
  const message = typeof error === "number" ? readExceptionMessage(error) : (error?.message ?? String(error));
  const hasOnlyErrorCode = /(error code = \d+\.?|ERROR_MESSAGE: )$/.test(message);
  return { error: (hasOnlyErrorCode && loggedError) || message, fatal, placement: getPlacementLog() };
}
