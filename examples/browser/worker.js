// Python runs here, so the page stays live and can stop a program that never ends.
import { startPython } from "./python.js";

const started = (async () => {
  const python = await startPython();
  python.FS.writeFile("playground.py", await (await fetch("playground.py")).text());
  return python;
})();

// A request names a function of playground.py. The page sends the next one after the reply.
onmessage = async ({ data }) => {
  try {
    const python = await started;
    python.globals.set("request", JSON.stringify(data));
    // Only `runPythonAsync` and its kin let Python wait for the GPU.
    const reply = await python.runPythonAsync("import playground; playground.answer(request)");
    postMessage({ kind: "reply", reply: JSON.parse(reply) });
  } catch (error) {
    postMessage({ kind: "crash", message: String(error) });
  }
};
