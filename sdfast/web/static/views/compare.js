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

function show({ report, pictures, gain }) {
  const { environment, comparisons: [comparison], speed_ups, techniques, kinds, remarks: unmeasured } = JSON.parse(report);
  const sides = comparison.measurements;
  const likeness = ({ psnr_db }) => (psnr_db === null ? "identical" : `PSNR ${psnr_db.toFixed(1)} dB`);
  const captions = sides.flatMap((side, i) => [`${SIDES[i]}\n${ranOn(side)}`, ...(i ? [`Difference ×${gain}\n${likeness(side)}`] : [])]);
  const figures = pictures.map((src, i) => make("figure", {}, make("img", { src, alt: "" }), make("figcaption", {}, captions[i])));

  $("findings").replaceChildren(
    make("div", {}, verdict(speed_ups.kernels, environment, comparison), bars(sides), make("div", { className: "figures" }, ...figures)),
    make("div", {}, table(sides, speed_ups)),
    ...(techniques.length ? [byTechnique(techniques)] : []),
    ...(kinds.length ? [byKind(kinds)] : []),
    remarks([...comparison.notices, ...unmeasured], sides.at(-1)),
  );
  $("export").onclick = () => saveAs("sdfast-comparison.json", new Blob([report], { type: "application/json" }));
  $("findings").hidden = $("export").hidden = false;
}

const ranOn = ({ backend }) => ({ null: "diffusers", torch: "our loop on PyTorch" })[backend] ?? `our kernels (${backend})`;

const interval = ({ low, high }) => `${low.toFixed(2)} to ${high.toFixed(2)}`;

const briefly = (speedUp) => (speedUp.clear ? `${speedUp.times.toFixed(2)}× (${interval(speedUp)})` : "no clear difference");

function verdict(speedUp, { device }, { model, dtype, settings }) {
  const job = [model, dtype, settings.size.join("×"), `${settings.steps} steps`];
  if (settings.count > 1) job.push(`${settings.count} images`);
  const range = speedUp.low === null ? null : `${interval(speedUp)} times`;
  const words = speedUp.clear
    ? `the speed of stock: ${range}, with 95% confidence`
    : `${range ? `These runs fit anything from ${range} the speed of stock` : "One run cannot tell a gain from chance"}. More runs or a quieter machine may tell.`;
  return make(
    "div",
    { className: speedUp.clear ? "verdict" : "verdict unclear" },
    make("strong", { id: "speed-up" }, speedUp.clear ? `${speedUp.times.toFixed(2)}×` : "No clear difference"),
    make("div", {}, words, make("p", { className: "quiet" }, `${device}\n${job.join(" · ")}`)),
  );
}

function bar(milliseconds, longest, className, words = "") {
  const length = make("span", { className, style: `width: ${(100 * milliseconds) / longest}%` });
  return make("div", { className: "measured" }, make("div", { className: "bar" }, length), make("span", {}, words + duration(milliseconds)));
}

const part = (name, note, sentence, ...bars) =>
  make("div", { className: "part" }, make("p", {}, make("b", {}, name), make("span", {}, note)), ...bars, make("p", { className: "quiet" }, sentence));

const section = (id, title, method, parts) => make("div", { id }, make("div", {}, make("h3", {}, title), make("p", { className: "quiet" }, method)), ...parts);

function byTechnique(techniques) {
  const longest = Math.max(...techniques.map(({ milliseconds }) => milliseconds));
  const parts = techniques.map(({ name, sentence, milliseconds, speed_up, why_not }, i) =>
    why_not ? part(name, `not measured: ${why_not}`, sentence) : part(name, speed_up ? briefly(speed_up) : "", sentence, bar(milliseconds, longest, i ? "ours" : "stock")),
  );
  return section("techniques", "By technique", "All the denoising steps. Each technique comes on top of those above it.", parts);
}

function byKind(kinds) {
  const longest = Math.max(...kinds.flatMap(({ stock_ms, ours_ms }) => [stock_ms, ours_ms]));
  const parts = kinds.map(({ name, sentence, stock_ms, ours_ms }) =>
    part(name[0].toUpperCase() + name.slice(1), "", sentence, bar(stock_ms, longest, "stock", "stock "), bar(ours_ms, longest, "ours", "ours ")),
  );
  return section("kinds", "By kind of block", "One step of one image, with each kind timed by itself.", parts);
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

function table(sides, speedUps) {
  const stages = Object.keys(sides[0].stages_ms);
  const memory = (bytes) => (bytes === null ? "GPU only" : `${(bytes / 2 ** 30).toFixed(2)} GiB`);
  const rows = [
    [`Median of ${sides[0].rounds_ms.length}`, (side) => duration(side.median_ms), "median"],
    ...stages.map((stage) => [stage, (side) => duration(side.stages_ms[stage]), `stage-row ${stage}`]),
    ["Times stock's speed", ({ side }) => (speedUps[side] ? briefly(speedUps[side]) : "")],
    ["Spread, slowest less fastest", (side) => duration(side.spread_ms)],
    ["Warm-up, not counted", (side) => duration(side.first_image_ms)],
    ["Peak memory", (side) => memory(side.peak_memory_bytes)],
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
function remarks(notices, { backend, fallbacks, shapes_by_kernel, vendor_shapes }) {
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
