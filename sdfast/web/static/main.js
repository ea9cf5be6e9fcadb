// Puts the page together.

import { connectComparison } from "./compare.js";
import { $ } from "./dom.js";
import { connectExamples, connectUploads } from "./files.js";
import { addField, Form } from "./form.js";
import { Jobs } from "./jobs.js";
import { tell } from "./messages.js";
import { Models } from "./models.js";
import { ProgressBar } from "./progress.js";
import { Renderer } from "./render.js";
import { address } from "./server.js";
import { Sketch } from "./sketch.js";
import { connectTools } from "./tools.js";
import { Viewer } from "./viewer.js";

export async function start() {
  const setup = await (await fetch(address("setup"))).json();
  const sketch = new Sketch($("sketch"));
  const form = new Form(setup.controls);
  const progress = new ProgressBar($("progress"));
  const jobs = new Jobs((...frame) => renderer.frame(...frame));
  const models = new Models(setup, { sketch, form, jobs, progress });
  const viewer = new Viewer((seed) => {
    form.set({ seed });
    tell(`The next pictures use seed ${seed}`);
  });
  const renderer = new Renderer({ sketch, form, models, jobs, viewer, progress });

  connectTools(sketch);
  addCanvasSize(sketch, setup.limits.side);
  connectExamples(setup.examples, { sketch, form, models });
  connectUploads(setup.limits.upload_mb, { sketch, form, models });
  connectComparison(setup.limits.runs, { jobs, renderer });
  $("studio").hidden = false;

  await models.open();
  $("studio").dataset.ready = "";
}

function addCanvasSize(sketch, max) {
  const min = 64;
  const reshape = () => sketch.reshape(fields.map((field) => Math.min(max, Math.max(min, Math.round(field.get())))));
  const fields = ["width", "height"].map((side, i) => {
    const help = `The canvas's ${side} in pixels. The picture takes the canvas's shape.`;
    const control = { name: `canvas_${side}`, label: `Canvas ${side}`, help, min, max, step: 8, value: sketch.size[i] };
    return addField({ ...control, kind: "number", place: "advanced" }, reshape);
  });
  sketch.addEventListener("change", () => fields.forEach((field, i) => field.set(sketch.size[i])));
}
