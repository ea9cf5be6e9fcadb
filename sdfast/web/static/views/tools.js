// What changes the drawing: the pointer, the toolbar, the palette, and their keys.

import { filling } from "../canvas/fill.js";
import { colourAt } from "../canvas/pixels.js";
import { connectPointer, locate, shortcut, showCursor } from "../canvas/pointer.js";
import { $, make } from "../dom.js";
import { sizeOf, stepsOf } from "../state/drawing.js";
import { addField } from "./form.js";
import { prepared } from "./paper.js";

const KEYS = { b: "pen", c: "paint", e: "eraser", g: "fill", i: "dropper" };
const WIDTHS = { pen: 1, eraser: 4, paint: 6 }; // times the slider's
const LEAST_SIDE = 64;
const PALETTE = {
  red: "#dc2828",
  orange: "#f5821e",
  yellow: "#fad732",
  green: "#32aa46",
  teal: "#1ea0a0",
  blue: "#2864e6",
  purple: "#8c3cc8",
  pink: "#fa96be",
  brown: "#82502d",
  black: "#1e1e1e",
  grey: "#969696",
  white: "#fafafa",
};

const widthOf = ({ tool, brush }) => brush * (WIDTHS[tool] ?? 0);

export function connectTools(workspace) {
  const pen = {
    isDown: () => Boolean(workspace.state.drawing.stroke),
    begin: workspace.beginStroke,
    extend: workspace.continueStroke,
    end: workspace.endStroke,
    drop: workspace.dropStroke,
  };
  connectPointer($("sketch"), (event, turned) => press(workspace, event, turned), pen);
  for (const tool of Object.values(KEYS)) $(tool).onclick = () => workspace.takeTool(tool);
  for (const [name, value] of Object.entries(PALETTE)) {
    const onclick = () => workspace.takeColour(value);
    $("swatches").append(make("button", { value, ariaLabel: name, title: name, style: `--colour: ${value}`, onclick }));
  }
  $("colour").oninput = () => workspace.takeColour($("colour").value);
  $("brush").oninput = () => workspace.sizeBrush($("brush").valueAsNumber);
  const pickFromPicture = (event) => {
    if (workspace.state.tools.tool !== "dropper") return;
    event.stopImmediatePropagation();
    workspace.takeColour(colourAt($("picture"), event));
  };
  $("picture").addEventListener("click", pickFromPicture, { capture: true });
  for (const name of ["undo", "redo", "clear"]) $(name).onclick = () => workspace[name]();
  document.addEventListener("keydown", (event) => type(workspace, event));
  new ResizeObserver(() => showCursor($("sketch"), widthOf(workspace.state.tools))).observe($("sketch"));

  workspace.watch(({ tools }) => [tools], showTools);
  workspace.watch(
    ({ drawing }) => [!drawing.done.length, !drawing.undone.length],
    (...disabled) => ([$("undo").disabled, $("redo").disabled] = disabled),
  );
  connectShape(workspace);
}

function press(workspace, event, turned) {
  const { tools, drawing } = workspace.state;
  const { layer, colour } = tools;
  const tool = turned ? "eraser" : event.altKey && layer === "paint" ? "dropper" : tools.tool;
  if (tool === "dropper") workspace.takeColour(colourAt($("painting"), event));
  else if (tool === "fill") prepared(filling(stepsOf(drawing), sizeOf(drawing), locate($("sketch"), event), colour)).then(workspace.addStep);
  else return { layer, width: widthOf({ ...tools, tool }), ...(tool === "paint" ? { colour } : { erases: tool === "eraser" }) };
  return null;
}

function type(workspace, event) {
  const key = shortcut(event);
  if (event.ctrlKey || event.metaKey) {
    if (key !== "z" && key !== "y") return;
    event.preventDefault();
    if (key === "y" || event.shiftKey) workspace.redo();
    else if (workspace.state.mask) workspace.undoMask();
    else workspace.undo();
  } else if (Object.hasOwn(KEYS, key)) {
    workspace.takeTool(KEYS[key]);
  } else if (key === "[" || key === "]") {
    $("brush").stepUp(key === "]" ? 1 : -1);
    workspace.sizeBrush($("brush").valueAsNumber);
  }
}

function showTools(tools) {
  const painting = tools.layer === "paint";
  [$("brush").value, $("colour").value] = [tools.brush, tools.colour];
  for (const tool of Object.values(KEYS)) $(tool).ariaPressed = tool === tools.tool;
  for (const swatch of $("swatches").children) swatch.ariaPressed = painting && swatch.value === tools.colour;
  $("eraser").title = `Erase ${painting ? "colour" : "lines"} (E)`;
  $("paint").style.setProperty("--colour", tools.colour);
  $("drawing").classList.toggle("painting", painting);
  $("picture").style.cursor = tools.tool === "dropper" ? "crosshair" : "";
  showCursor($("sketch"), widthOf(tools));
}

function connectShape(workspace) {
  const parse = (text) => text.split("x").map(Number);
  $("shape").onchange = () => workspace.addStep({ size: parse($("shape").value) });
  const fields = ["width", "height"].map((side, axis) => {
    const help = `The canvas's ${side} in pixels. The picture takes the canvas's shape.`;
    const control = { name: `canvas_${side}`, label: `Canvas ${side}`, help, min: LEAST_SIDE, max: workspace.state.setup.limits.side, step: 8, value: 512 };
    const reshape = (length) => workspace.addStep({ size: sizeOf(workspace.state.drawing).map((now, i) => (i === axis ? length : now)) });
    return addField({ ...control, kind: "number", own: true, place: "advanced" }, reshape);
  });
  workspace.watch(
    ({ drawing }) => sizeOf(drawing),
    (...size) => {
      const fits = ([width, height]) => Math.abs((width / height) * (size[1] / size[0]) - 1) < 0.02;
      $("shape").value = [...$("shape").options].find(({ value }) => fits(parse(value)))?.value ?? "";
      fields.forEach((show, axis) => show(size[axis]));
    },
  );
}
