// The playground's page: the editor, the output, and the requests to Python in worker.js.
const element = (id) => document.getElementById(id);
function create(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Python

let worker, settle;
const pictures = new Map(); // by title

function setState(state, status) {
  document.body.dataset.state = state;
  element("status").textContent = status;
  for (const id of ["run", "sample", "kernel", "target"]) element(id).disabled = state !== "ready";
  element("stop").disabled = state !== "busy" && state !== "crashed";
  element("stop").textContent = state === "crashed" ? "Restart" : "Stop";
}

// If Python is stopped or crashes, the reply never comes.
function ask(request) {
  worker.postMessage(request);
  return new Promise((resolve) => { settle = resolve; });
}

async function startWorker(status) {
  worker?.terminate();
  worker = new Worker("worker.js", { type: "module" });
  worker.onmessage = ({ data }) => messages[data.kind](data);
  worker.onerror = ({ message }) => messages.crash({ message: message ?? "worker.js did not load" });
  element("kernel").replaceChildren();
  setState("starting", status);
  const { gpu, reason } = await ask({ call: "devices" });
  element("adapter").textContent = gpu ? `WebGPU: ${gpu}` : `Only the simulator runs here: ${reason}`;
  element("device").options[0].disabled = !gpu;
  if (!gpu && element("device").value === "webgpu") element("device").value = "sim";
  setState("ready", "Ready. Ctrl+Enter runs the program.");
}

const messages = {
  reply: ({ reply }) => settle(reply),
  text({ text }) {
    const output = element("output");
    if (output.lastChild?.tagName !== "PRE") output.append(create("pre"));
    output.lastChild.append(text);
  },
  picture({ title, width, pixels }) {
    if (!pictures.has(title)) {
      pictures.set(title, create("canvas", { role: "img", ariaLabel: title || "A picture" }));
      element("output").append(create("figure", {}, pictures.get(title), create("figcaption", {}, title)));
    }
    const image = new ImageData(new Uint8ClampedArray(pixels.buffer), width);
    const canvas = Object.assign(pictures.get(title), { width, height: image.height });
    canvas.getContext("2d").putImageData(image, 0, 0);
  },
  crash({ message }) {
    showError({ kind: "Python has stopped", message, calls: "" });
    setState("crashed", "Python has stopped.");
  },
};

// Running

let faultyLine;

function errorBox({ kind, message, calls, line }) {
  return create("div", { className: "error" },
    create("strong", {}, line ? `${kind}, line ${line}` : kind),
    create("pre", {}, message),
    create("pre", { className: "calls", hidden: !calls }, calls));
}

function showError(error) {
  chooseTab("output");
  const box = errorBox(error);
  element("output").append(box);
  box.scrollIntoView({ block: "nearest" });
  faultyLine = error.line && editor.addLineClass(error.line - 1, "background", "faulty-line");
  if (faultyLine) editor.scrollIntoView({ line: error.line - 1, ch: 0 }, 60);
}

function unmarkLine() {
  if (faultyLine) editor.removeLineClass(faultyLine, "background");
  faultyLine = null;
}

async function run() {
  if (document.body.dataset.state !== "ready") return;
  unmarkLine();
  pictures.clear();
  element("output").replaceChildren();
  const { value: device, text: name } = element("device").selectedOptions[0];
  setState("busy", `Running on ${name}…`);
  const { error, seconds, kernels } = await ask({ call: "run", program: editor.getValue(), device });
  const chosen = element("kernel").value;
  element("kernel").replaceChildren(...kernels.map((x) => new Option(x, x, false, x === chosen)));
  if (error) showError(error);
  setState("ready", `${error ? "Failed" : "Finished"} after ${seconds.toFixed(2)} s on ${name}.`);
  await showCode();
}

// Generated code

const listing = CodeMirror(element("listing"), {
  theme: "page", readOnly: true, lineNumbers: true, screenReaderLabel: "Generated code",
});

async function showCode() {
  if (element("code").hidden) return;
  listing.setValue("");
  const [kernel, target] = [element("kernel").value, element("target").value];
  const isReady = document.body.dataset.state === "ready";
  element("code-notice").textContent = kernel && isReady ? ""
    : "The code appears here once the program has launched a kernel of its own, and has ended.";
  if (!kernel || !isReady) return;
  const [status, focused] = [element("status").textContent, document.activeElement];
  setState("busy", `Compiling ${kernel} for ${target}…`);
  const { source, error } = await ask({ call: "source", kernel, target });
  if (error) element("code-notice").append(errorBox(error));
  listing.setOption("mode", /^(webgpu|cuda|hip|metal)/.test(target) ? "text/x-c++src" : null);
  listing.setValue(source ?? "");
  listing.refresh();
  setState("ready", status);
  if (document.activeElement === document.body) focused.focus(); // a disabled menu loses it
}

function chooseTab(chosen) {
  for (const name of ["output", "code"]) {
    element(name).hidden = name !== chosen;
    element(`${name}-tab`).ariaPressed = name === chosen;
  }
}

// The editor. The browser keeps the edits to each sample.

const editor = CodeMirror(element("editor"), {
  mode: "python", theme: "page", lineNumbers: true, indentUnit: 4, screenReaderLabel: "Program",
  extraKeys: {
    "Tab": "indentMore", "Shift-Tab": "indentLess", "Ctrl-/": "toggleComment",
    "Cmd-/": "toggleComment", "Esc": () => element("output-tab").focus(),
  },
});
const { samples } = await (await fetch("contents.json")).json();
const sample = element("sample");
const editsKey = () => `cubelet playground: ${sample.value}`;

function openSample() {
  history.replaceState(null, "", `#${sample.value}`);
  editor.setValue(localStorage.getItem(editsKey()) ?? samples[sample.value]);
  editor.clearHistory();
}

editor.on("change", () => {
  unmarkLine();
  const isEdited = editor.getValue() !== samples[sample.value];
  element("reset").disabled = !isEdited;
  if (isEdited) localStorage.setItem(editsKey(), editor.getValue());
  else localStorage.removeItem(editsKey());
});

for (const [name, text] of Object.entries(samples)) {
  const title = text.match(/^"""([^.]*)/)[1];
  sample.append(new Option(title, name, false, `#${name}` === location.hash));
}
sample.onchange = () => { openSample(); run(); };
element("reset").onclick = () => editor.setValue(samples[sample.value]);
element("run").onclick = run;
element("stop").onclick = () => startWorker("Stopped. Starting Python again…");
element("output-tab").onclick = () => chooseTab("output");
element("code-tab").onclick = () => { chooseTab("code"); showCode(); };
element("kernel").onchange = element("target").onchange = showCode;
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) run();
});

openSample();
await startWorker("Starting Python…");
if (element("reset").disabled) await run(); // an edited program may be one that never ends
