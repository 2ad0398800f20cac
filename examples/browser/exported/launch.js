// Launches an exported WGSL kernel from its JSON description alone. See docs/export.md.
// A tensor is { shape, data }, with `data` a row-major typed array.
"use strict";

const ARRAYS = {
  bool: Uint8Array, i8: Int8Array, u8: Uint8Array, i16: Int16Array, u16: Uint16Array,
  i32: Int32Array, u32: Uint32Array, f32: Float32Array,
};
const MOST_CUBES_PER_DISPATCH = 65535;
const INDEX32_LIMIT = 2 ** 30;

const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const padded = (bytes) => Math.max(16, Math.ceil(bytes / 16) * 16);

function arrayType(type) {
  if (!Object.hasOwn(ARRAYS, type)) throw new Error(`this example has no ${type} values`);
  return ARRAYS[type];
}

// Checks that `source` is the code that `description` describes.
async function checkKernel(description, source) {
  if (description?.format !== "cubelet kernel") throw new Error("not a kernel's description");
  if (description.version !== 1) throw new Error(`unknown format version ${description.version}`);
  const backend = description.target.backend;
  if (backend !== "webgpu") throw new Error(`the kernel is for ${backend}, not webgpu`);
  const text = new TextEncoder().encode(source.replaceAll("\r\n", "\n").trim());
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", text));
  const checksum = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
  if (checksum !== description.checksums.source) {
    throw new Error(`${description.files.source} does not match its checksum`);
  }
}

// `size` has the units on each axis for a kernel that was compiled with --over, else the cubes.
// The tensors that the kernel writes are updated in place. Returns { printed, fault }.
async function launch(device, description, source, size, args) {
  checkCall(description, size, args);
  const { over, cube_dim, cubes_at_once } = description.launch;
  const [x, y, z] = [0, 1, 2].map((a) => Math.ceil((size[a] ?? 1) / (over ? cube_dim[a] : 1)));
  const groups = Math.ceil(x / cubes_at_once);

  const scopes = ["validation", "out-of-memory"];
  for (const scope of scopes) device.pushErrorScope(scope);
  const { STORAGE, UNIFORM, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const owned = [];
  const createBuffer = (bytes, usage) => {
    owned.push(device.createBuffer({ size: padded(bytes), usage }));
    return owned.at(-1);
  };
  const upload = (buffer, bytes) => {
    const whole = new Uint8Array(buffer.size);
    whole.set(bytes);
    device.queue.writeBuffer(buffer, 0, whole);
  };

  const uniform = createBuffer(description.packed_bytes, UNIFORM | COPY_DST);
  const storage = description.parameters.filter((p) => p.type === "buffer").map((parameter) => {
    const bytes = contents(description, parameter, args);
    const buffer = createBuffer(bytes.length, STORAGE | COPY_SRC | COPY_DST);
    upload(buffer, bytes);
    return { ...parameter, bytes, buffer, type: parameter.written ? "storage" : "read-only-storage" };
  });
  const bindings = [{ binding: 0, buffer: uniform, type: "uniform" }, ...storage];
  // An automatic layout would leave out the bindings that the code happens not to use.
  const layout = device.createBindGroupLayout({
    entries: bindings.map(({ binding, type }) => (
      { binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } })),
  });
  const group = device.createBindGroup({
    layout, entries: bindings.map(({ binding, buffer }) => ({ binding, resource: { buffer } })),
  });
  const pipeline = device.createComputePipeline({
    layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
    compute: { module: device.createShaderModule({ code: source }), entryPoint: "main" },
  });

  for (let before = 0; before < groups; before += MOST_CUBES_PER_DISPATCH) {
    const count = Math.min(groups - before, MOST_CUBES_PER_DISPATCH);
    const own = { first_site: 1, cubes_before: before, cubes_outside: groups - count };
    upload(uniform, pack(description, size, args, own));
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, group);
    pass.dispatchWorkgroups(count, y, z);
    pass.end();
    device.queue.submit([encoder.finish()]);
  }

  const encoder = device.createCommandEncoder();
  const written = storage.filter((entry) => entry.written).map(({ buffer, bytes }) => {
    const copy = createBuffer(buffer.size, MAP_READ | COPY_DST);
    encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
    return { copy, bytes };
  });
  device.queue.submit([encoder.finish()]);
  try {
    const error = (await Promise.all(scopes.map(() => device.popErrorScope()))).find(Boolean);
    if (error) throw new Error(`WebGPU refused the launch: ${error.message}`);
    for (const { copy, bytes } of written) {
      await copy.mapAsync(GPUMapMode.READ);
      bytes.set(new Uint8Array(copy.getMappedRange(), 0, bytes.length));
    }
  } finally {
    for (const buffer of owned) buffer.destroy();
  }

  const log = storage.find((entry) => entry.role === "log");
  const read = (kind) => (log ? records(description, log.bytes, kind) : []);
  const [fault] = read("fault");
  return {
    printed: read("print").map((record) => record.text).join(""),
    fault: fault && fault.text + fault.calls.map((c) => `\n  ${c.file}, line ${c.line}`).join(""),
  };
}

function checkCall(description, size, args) {
  const { over, cube_dim } = description.launch;
  const fits = over ? size.length === over : size.length >= 1 && size.length <= 3;
  if (!fits || !size.every((n) => Number.isInteger(n) && n >= 0)) {
    throw new Error(`the launch's size must be ${over ?? "1 to 3"} whole number(s)`);
  }
  const rounded = size.map((n, a) => (over ? Math.ceil(n / cube_dim[a]) : n));
  if (product(rounded) * product(cube_dim) >= INDEX32_LIMIT) throw new Error("too many units");

  for (const { name, kind, type, rank, unit_axis, alignment } of description.arguments) {
    const value = args[name];
    if (kind === "tensor") {
      const Kind = arrayType(type);
      const isLike = value?.data instanceof Kind && value.shape.length === rank;
      if (!isLike || value.data.length !== product(value.shape)) {
        throw new Error(`${name} must be a tensor of ${type} with rank ${rank}`);
      }
      value.shape.forEach((extent, axis) => {
        const step = stride(value, axis);
        const isWrong = axis === unit_axis ? step !== 1 : (step * Kind.BYTES_PER_ELEMENT) % alignment;
        if (extent > 1 && isWrong) throw new Error(`${name} cannot have stride ${step} on axis ${axis}`);
      });
    } else if (kind === "scalar") {
      const fits = type === "index" ? Number.isInteger(value) && Math.abs(value) < INDEX32_LIMIT
        : type === "f32" ? typeof value === "number" : arrayType(type).of(value)[0] === value;
      if (!fits || (type === "bool" && value > 1)) throw new Error(`${name} must be one ${type}`);
    } else if (kind !== "constant") {
      throw new Error(`this example takes no ${kind} arguments, such as ${name}`);
    }
  }
  for (const multiple of description.multiples) {
    if (supplied(multiple, size, args) % multiple.of) {
      throw new Error(`lines of ${multiple.of} do not divide the last axis of ${multiple.argument}`);
    }
  }
}

function stride(tensor, axis) {
  return product(tensor.shape.slice(axis + 1));
}

function supplied({ role, argument, axis }, size, args) {
  const value = args[argument];
  switch (role) {
    case "shape": return value.shape[axis];
    case "stride": return value.shape[axis] > 1 ? stride(value, axis) : 0;
    case "scalar": return value;
    case "extent": return size[axis];
    default: throw new Error(`unknown parameter role ${role}`);
  }
}

function pack(description, size, args, own) {
  const packed = new Uint8Array(description.packed_bytes);
  for (const parameter of description.parameters) {
    if (parameter.type === "buffer") continue; // each starts at byte 0 of a binding of its own
    const value = own[parameter.role] ?? supplied(parameter, size, args);
    packed.set(new Uint8Array(arrayType(parameter.type).of(value).buffer), parameter.offset);
  }
  return packed;
}

function contents({ log }, parameter, args) {
  if (parameter.role === "log") return new Uint8Array(log.head_bytes + 8 * log.words);
  if (parameter.role === "table") {
    return Uint8Array.from(atob(parameter.contents), (letter) => letter.charCodeAt(0));
  }
  const { data } = args[parameter.argument];
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}

// The messages in one log. Python's format specifications are ignored.
function records({ log, sites }, bytes, kind) {
  const { start, capacity } = log[kind];
  const word = (position, type) => {
    const Kind = { i64: BigInt64Array, u64: BigUint64Array }[type] ?? arrayType(type);
    return new Kind(bytes.buffer, log.head_bytes + 8 * (start + position), 1)[0];
  };
  const found = [];
  for (let position = 0; position < capacity && word(position, "u32"); ) {
    let site = sites[word(position++, "u32") - 1];
    const values = site.types.map((type) => word(position++, type));
    while (site.choices.length) site = site.choices[values.shift()];
    const text = site.text.map((part) => (typeof part === "string" ? part : values.shift()));
    found.push({ text: text.join(""), calls: site.calls });
  }
  return found;
}
