// The top-level page: opens the frames that the server requests, and shows their progress.
// Each frame holds one instance of the runtime. Compiled WebAssembly is cached here, so a new frame starts quickly.

const PROGRESS_INTERVAL_MS = 500;

globalThis.compiledModules = new Map();
globalThis.progress = { status: "Connected. Keep this tab open and visible.", target: "", adapter: "", runs: 0 };

function renderProgress() {
  for (const [id, value] of Object.entries(progress)) document.getElementById(id).textContent = value;
}

const socket = new WebSocket(new URL("control", location.href.replace("http", "ws")));
socket.onopen = () => {
  setInterval(renderProgress, PROGRESS_INTERVAL_MS);
  navigator.wakeLock?.request().catch(() => {}); // a phone suspends the page when its screen turns off
};
socket.onmessage = ({ data }) => document.body.append(Object.assign(document.createElement("iframe"), { src: data }));
socket.onclose = ({ reason }) => {
  progress.status = reason || "The run has ended. You can close this tab.";
  renderProgress();
};
