// Starts Pyodide with Cubelet installed, on a page or in a worker.
import { loadPyodide } from "./node_modules/pyodide/pyodide.mjs";

const here = (path) => new URL(path, import.meta.url).href;

export async function startPython() {
  const { wheels } = await (await fetch(here("contents.json"))).json();
  return loadPyodide({ packages: wheels.map(here) });
}
