// Makes a form from a kernel's description, and shows what a launch gives.
"use strict";

const element = (id) => document.getElementById(id);
const SIZE = "launch size"; // which no argument can be called
let kernel, device;

function show(texts) {
  for (const id of ["results", "printed", "fault", "error"]) element(id).textContent = texts[id] ?? "";
}

function handle(id, type, action) {
  element(id).addEventListener(type, async (event) => {
    event.preventDefault();
    show({});
    document.body.dataset.state = "busy";
    try {
      await action();
    } catch (error) {
      show({ error: error.message });
    }
    document.body.dataset.state = "ready";
  });
}

function parse(name, text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${name} is not JSON: ${error.message}`);
  }
}

function addField(name, label, value) {
  const row = Object.assign(document.createElement("label"), { textContent: label });
  row.append(Object.assign(document.createElement("input"), { name, value: JSON.stringify(value) }));
  element("fields").append(row);
}

function toTensor({ name, type }, nested) {
  const shape = [];
  for (let inner = nested; Array.isArray(inner); inner = inner[0]) shape.push(inner.length);
  const isRegular = (item, axis) => (axis === shape.length ? typeof item === "number"
    : Array.isArray(item) && item.length === shape[axis] && item.every((x) => isRegular(x, axis + 1)));
  if (!isRegular(nested, 0)) throw new Error(`${name} must be numbers, in rows of one length`);
  const numbers = [nested].flat(Infinity);
  const data = arrayType(type).from(numbers);
  const stray = numbers.find((number, i) => type !== "f32" && number !== data[i]);
  if (stray !== undefined) throw new Error(`${name} holds ${type}, which ${stray} is not`);
  return { shape, data };
}

function toNested({ shape, data }) {
  if (!shape.length) return data[0];
  const step = product(shape.slice(1));
  return Array.from({ length: shape[0] }, (_, i) => (
    toNested({ shape: shape.slice(1), data: data.slice(i * step, (i + 1) * step) })));
}

function toText(nested) {
  return Array.isArray(nested) ? `[${nested.map(toText).join(", ")}]` : String(nested);
}

async function openDevice() {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) throw new Error("this browser has no WebGPU");
  const { maxStorageBuffersPerShaderStage } = adapter.limits;
  const requiredFeatures = ["shader-f16"].filter((name) => adapter.features.has(name));
  return adapter.requestDevice({ requiredFeatures, requiredLimits: { maxStorageBuffersPerShaderStage } });
}

handle("files", "change", async () => {
  element("call").hidden = true;
  const files = [...element("files").files];
  const json = files.find((file) => file.name.endsWith(".json"));
  const code = files.find((file) => file.name.endsWith(".wgsl"));
  if (!json || !code || files.length > 2) throw new Error("choose one .json file and its .wgsl file");
  kernel = { description: parse(json.name, await json.text()), source: await code.text() };
  await checkKernel(kernel.description, kernel.source);

  const { name, launch: { over }, arguments: args } = kernel.description;
  element("name").textContent = name;
  element("fields").replaceChildren();
  addField(SIZE, over ? "Units on each axis" : "Cubes on each axis", Array(over ?? 1).fill(4));
  for (const { name, kind, type, rank, written, default: given } of args) {
    if (kind === "tensor") {
      const data = Array.from({ length: 4 ** rank }, (_, i) => (written ? 0 : i));
      addField(name, `${name}: ${type}, rank ${rank}`, toNested({ shape: Array(rank).fill(4), data }));
    } else if (kind === "scalar") {
      const number = { True: 1, False: 0 }[given] ?? Number(given ?? 1);
      addField(name, `${name}: ${type}`, number);
    }
  }
  element("call").hidden = false;
});

handle("call", "submit", async () => {
  const form = new FormData(element("call"));
  const { description, source } = kernel;
  const args = {};
  for (const argument of description.arguments.filter(({ name }) => form.has(name))) {
    const value = parse(argument.name, form.get(argument.name));
    args[argument.name] = argument.kind === "tensor" ? toTensor(argument, value) : value;
  }
  device ??= await openDevice();
  const size = [parse(SIZE, form.get(SIZE))].flat();
  const { printed, fault } = await launch(device, description, source, size, args);
  const written = description.arguments.filter((argument) => argument.written);
  const results = written.map(({ name }) => `${name} = ${toText(toNested(args[name]))}`).join("\n");
  show({ results, printed, fault });
});
