// What changes the drawing: mouse, finger and stylus, the toolbar, and its keys.

import { $ } from "./dom.js";

const ERASER_WIDTH = 4; // times the brush's
const STYLUS_ERASER = 32; // in `buttons`

export function connectTools(sketch) {
  connectPointer(sketch, $("sketch"));
  $("pen").onclick = () => choose("pen");
  $("eraser").onclick = () => choose("eraser");
  $("undo").onclick = () => sketch.undo();
  $("redo").onclick = () => sketch.redo();
  $("clear").onclick = () => sketch.clear();
  $("shape").onchange = () => sketch.add({ size: parseSize($("shape").value) });
  $("brush").oninput = showCursor;
  document.addEventListener("keydown", press);
  new ResizeObserver(showCursor).observe($("sketch"));

  const reflect = () => {
    $("undo").disabled = !sketch.canUndo;
    $("redo").disabled = !sketch.canRedo;
    $("invitation").hidden = !sketch.blank;
    const fits = ({ value }) => Math.abs(ratio(parseSize(value)) / ratio(sketch.size) - 1) < 0.02;
    $("shape").value = [...$("shape").options].find(fits)?.value ?? "";
  };
  sketch.addEventListener("change", reflect);
  reflect();
}

const parseSize = (text) => text.split("x").map(Number);
const ratio = ([width, height]) => width / height;
const erasing = () => $("eraser").ariaPressed === "true";
const brushWidth = (erases) => $("brush").valueAsNumber * (erases ? ERASER_WIDTH : 1);

function choose(tool) {
  for (const id of ["pen", "eraser"]) $(id).ariaPressed = id === tool;
  showCursor();
}

function connectPointer(sketch, canvas) {
  let held; // the one pointer that draws: a palm or a second finger does not
  const point = (event) => {
    const pressure = event.pointerType === "pen" ? 0.25 + 1.5 * event.pressure : 1; // a pen that feels none says 0.5
    return [...sketch.locate(event), brushWidth(held.erases) * pressure];
  };
  const holds = (event) => sketch.penIsDown && event.pointerId === held.id;

  canvas.onpointerdown = (event) => {
    if (event.button !== 0 && !(event.buttons & STYLUS_ERASER)) return;
    if (sketch.penIsDown) {
      if (event.pointerType !== "pen") return;
      sketch.endStroke(); // that was the hand that holds the stylus
      sketch.undo();
    }
    document.activeElement?.blur(); // so that Ctrl+Z means the drawing, not the prompt
    canvas.setPointerCapture(event.pointerId);
    held = { id: event.pointerId, erases: erasing() || Boolean(event.buttons & STYLUS_ERASER) };
    sketch.beginStroke({ layer: "lines", erases: held.erases }, point(event));
  };
  canvas.onpointermove = (event) => {
    if (!holds(event)) return;
    const between = event.getCoalescedEvents?.() ?? [];
    sketch.extendStroke((between.length ? between : [event]).map(point));
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    if (holds(event)) sketch.endStroke();
  };
}

function press(event) {
  if (event.target.matches("textarea, [type=text], [type=number], dialog, dialog *") || event.altKey || !event.key) return;
  // On a keyboard of another alphabet, a shortcut is known by its place.
  const key = (/^[ -~]+$/.test(event.key) ? event.key : event.code.replace("Key", "")).toLowerCase();
  if (event.ctrlKey || event.metaKey) {
    if (key !== "z" && key !== "y") return;
    event.preventDefault();
    $(key === "y" || event.shiftKey ? "redo" : "undo").click();
  } else if (key === "b" || key === "e") {
    choose(key === "b" ? "pen" : "eraser");
  } else if (key === "[" || key === "]") {
    $("brush").stepUp(key === "]" ? 1 : -1);
    showCursor();
  }
}

/** A ring as wide as the stroke will be. */
function showCursor() {
  const canvas = $("sketch");
  const scale = Math.min(canvas.clientWidth, canvas.clientHeight) / 512;
  const radius = Math.min(60, Math.max(2.5, (brushWidth(erasing()) * scale) / 2));
  const centre = Math.ceil(radius) + 2;
  const ring = (colour, width) =>
    `<circle cx="${centre}" cy="${centre}" r="${radius}" fill="none" stroke="${colour}" stroke-width="${width}"/>`;
  const svg = `<svg xmlns="http://www.w3.org/2000/svg" width="${2 * centre}" height="${2 * centre}">
    ${ring("white", 3)}${ring("black", 1.25)}</svg>`;
  canvas.style.cursor = `url("data:image/svg+xml,${encodeURIComponent(svg)}") ${centre} ${centre}, crosshair`;
}
