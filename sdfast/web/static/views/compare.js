// The latency panel.

import { $, duration, make, saveAs } from "../dom.js";
import { essence, recipeOf } from "../state/recipes.js";
import { COMPARED_APART } from "../state/renderer.js";

const SIDES = ["Stock", "Accelerated", "Fast precision"];

export function connectComparison(workspace, renderer) {
  $("runs").max = workspace.state.setup.limits.runs;
  $("compare").onclick = async () => {
    if (!$("runs").reportValidity()) return;
    const earlier = workspace.state.findings;
    await renderer.compare($("runs").valueAsNumber);
    if (workspace.state.findings !== earlier) $("comparison").scrollIntoView({ block: "nearest", behavior: "smooth" });
  };
  workspace.watch(({ waiting }) => [waiting.includes("compare")], (busy) => ($("compare").disabled = busy));
  workspace.watch(({ findings }) => [findings], (findings) => findings && show(findings));
  workspace.watch(
    ({ findings, drawing, settings, model }) => [findings, drawing.done, settings, model],
    (findings, _, __, { current }) => {
      $("outdated").hidden = !findings || !current.model || findings.essence === essence(recipeOf(workspace.state), ...COMPARED_APART);
    },
  );
}

function show({ report, pictures, gain, speed_up }) {
  const { environment, comparisons: [comparison] } = JSON.parse(report);
  const sides = comparison.measurements;
  const likeness = ({ psnr_db }) => (psnr_db === null ? "identical" : `PSNR ${psnr_db.toFixed(1)} dB`);
  const captions = sides.flatMap((side, i) => (i ? [SIDES[i], `Difference ×${gain}\n${likeness(side)}`] : SIDES[i]));
  const figures = pictures.map((src, i) => make("figure", {}, make("img", { src, alt: "" }), make("figcaption", {}, captions[i])));

  $("findings").replaceChildren(
    make("div", {}, verdict(speed_up, environment, comparison), bars(sides), make("div", { className: "figures" }, ...figures)),
    make("div", {}, table(sides)),
    remarks(comparison, sides.at(-1)),
  );
  $("export").onclick = () => saveAs("sdfast-comparison.json", new Blob([report], { type: "application/json" }));
  $("findings").hidden = $("export").hidden = false;
}

function verdict(speedUp, { device }, { model, dtype, settings }) {
  const job = [model, dtype, settings.size.join("×"), `${settings.steps} steps`];
  if (settings.count > 1) job.push(`${settings.count} images`);
  return make(
    "div",
    { className: "verdict" },
    make("strong", { id: "speed-up" }, `${speedUp.toFixed(2)}×`),
    make("div", {}, "the speed of stock", make("p", { className: "quiet" }, `${device}\n${job.join(" · ")}`)),
  );
}

function bars(sides) {
  const longest = Math.max(...sides.map((side) => Object.values(side.stages_ms).reduce((a, b) => a + b)));
  const rows = sides.flatMap((side, i) => {
    const parts = Object.entries(side.stages_ms).map(([stage, time]) =>
      make("span", { className: stage, title: `${stage} ${duration(time)}`, style: `width: ${(100 * time) / longest}%` }),
    );
    return [make("span", {}, SIDES[i]), make("div", { className: "bar" }, ...parts)];
  });
  return make("div", { className: "bars" }, ...rows);
}

function table(sides) {
  const stages = Object.keys(sides[0].stages_ms);
  const memory = (bytes) => (bytes === null ? "GPU only" : `${(bytes / 2 ** 30).toFixed(2)} GiB`);
  const rows = [
    [`Median of ${sides[0].rounds_ms.length}`, (side) => duration(side.median_ms), "median"],
    ...stages.map((stage) => [stage, (side) => duration(side.stages_ms[stage]), `stage-row ${stage}`]),
    ["Times stock's speed", (side) => (sides[0].median_ms / side.median_ms).toFixed(2)],
    ["Spread, slowest less fastest", (side) => duration(side.spread_ms)],
    ["Warm-up, not counted", (side) => duration(side.first_image_ms)],
    ["Peak memory", (side) => memory(side.peak_memory_bytes)],
    ["Backend", (side) => side.backend ?? "diffusers"],
  ];
  return make(
    "table",
    {},
    make("tr", {}, make("td"), ...sides.map((_, i) => make("th", { scope: "col" }, SIDES[i]))),
    ...rows.map(([label, read, className = ""]) =>
      make("tr", { className }, make("th", { scope: "row" }, label), ...sides.map((side) => make("td", {}, read(side)))),
    ),
  );
}

/** Whatever was not our kernels' work. */
function remarks({ notices }, { backend, fallbacks, shapes_by_kernel, vendor_shapes }) {
  const shapes = Object.values(shapes_by_kernel).reduce((a, b) => a + b, 0);
  const vendor = Object.keys(vendor_shapes).length;
  const lines = [
    backend === "torch" && "No custom kernel ran: the accelerated side is sdfast's loop and blocks on PyTorch's operations.",
    shapes > 0 && `${shapes - vendor} of the ${shapes} shapes seen so far run on sdfast's kernels, and ${vendor} on the vendor's.`,
    ...(fallbacks.length ? fallbacks : ["Nothing fell back to stock code."]),
    ...notices,
  ];
  return make("ul", { className: "quiet" }, ...lines.filter(Boolean).map((line) => make("li", {}, line)));
}
