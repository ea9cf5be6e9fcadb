// Puts the page together.

import { connectComparison } from "./compare.js";
import { Desk } from "./desk.js";
import { $ } from "./dom.js";
import { connectExamples, connectUploads } from "./files.js";
import { addField, Form } from "./form.js";
import { watchColourWords } from "./hint.js";
import { History } from "./history.js";
import { Jobs } from "./jobs.js";
import { connectLoras } from "./loras.js";
import { Memory } from "./memory.js";
import { resolved } from "./messages.js";
import { Models } from "./models.js";
import { ProgressBar } from "./progress.js";
import { connectReference } from "./reference.js";
import { LIVE_STEPS, Renderer } from "./render.js";
import { Retouch } from "./retouch.js";
import { connection, fetchSetup } from "./server.js";
import { Sketch } from "./sketch.js";
import { Tools } from "./tools.js";
import { Viewer } from "./viewer.js";

export async function start() {
  const setup = await fetchSetup();
  const sketch = new Sketch($("paper"), { paint: $("painting"), lines: $("sketch") });
  const form = new Form(setup.controls);
  form.add(LIVE_STEPS);
  form.include("live");
  connectLoras(setup.loras, setup.limits, form);
  connectReference(form);
  const progress = new ProgressBar($("progress"));
  const jobs = new Jobs((frame) => renderer.frame(frame));
  const models = new Models(setup, { sketch, form, jobs, progress });
  const desk = new Desk({ sketch, form, models });
  const viewer = new Viewer(desk);
  const history = new History(viewer);
  const renderer = new Renderer({ desk, jobs, viewer, history, progress });
  const tools = new Tools(sketch);
  const retouch = new Retouch(setup.limits.side, { desk, renderer, viewer, history, tools });

  addCanvasSize(sketch, setup.limits.side);
  connectExamples(setup.examples, desk);
  connectUploads(setup.limits, desk);
  connectComparison(setup.limits.runs, { desk, jobs, renderer });
  watchColourWords(desk);
  connection.addEventListener("back", () => resolved("server"));
  $("logout").hidden = !setup.login;

  const earlier = await new Memory({ sketch, form, models, renderer, viewer, history, tools, retouch }).resume();
  $("studio").hidden = false;
  await models.resume(earlier);
  $("studio").dataset.ready = "";
}

function addCanvasSize(sketch, max) {
  const min = 64;
  const reshape = () => sketch.add({ size: fields.map((field) => Math.min(max, Math.max(min, Math.round(field.get())))) });
  const fields = ["width", "height"].map((side, i) => {
    const help = `The canvas's ${side} in pixels. The picture takes the canvas's shape.`;
    const control = { name: `canvas_${side}`, label: `Canvas ${side}`, help, min, max, step: 8, value: sketch.size[i] };
    return addField({ ...control, kind: "number", place: "advanced" }, reshape);
  });
  sketch.addEventListener("change", () => fields.forEach((field, i) => field.set(sketch.size[i])));
}
