// Strokes from a mouse, a finger or a stylus.

import { UNIT } from "../state/drawing.js";

const STYLUS_ERASER = 32; // in `buttons`
// A `pointermove` is held back until the next display frame, by when a live frame could be on its way.
const MOVE = "onpointerrawupdate" in window ? "onpointerrawupdate" : "onpointermove";

/** From a position on the screen to a point of the drawing on that canvas. */
export function locate(canvas, { clientX, clientY }) {
  const box = canvas.getBoundingClientRect();
  const scale = UNIT / Math.min(box.width, box.height);
  return [(clientX - box.x - box.width / 2) * scale, (clientY - box.y - box.height / 2) * scale];
}

/**
 * `brushFor(event, turned)` gives a new stroke's `width` and the rest of its step, or nothing if the press is no stroke.
 * `pen` says whether it `isDown`, and can `begin`, `extend`, `end` and `drop` a stroke.
 */
export function connectPointer(canvas, brushFor, pen) {
  let held; // the one pointer that draws: a palm or a second finger does not
  const point = (event) => {
    const pressure = event.pointerType === "pen" ? 0.25 + 1.5 * event.pressure : 1; // a pen that feels none says 0.5
    return [...locate(canvas, event), held.width * pressure];
  };
  const holds = (event) => pen.isDown() && event.pointerId === held.id;

  canvas.onpointerdown = (event) => {
    const turned = Boolean(event.buttons & STYLUS_ERASER);
    if (event.button !== 0 && !turned) return;
    if (pen.isDown()) {
      if (event.pointerType !== "pen") return;
      pen.drop(); // that was the hand that holds the stylus
    }
    document.activeElement?.blur(); // so that Ctrl+Z means the drawing, not the prompt
    const { width, ...brush } = brushFor(event, turned) ?? {};
    if (!width) return;
    canvas.setPointerCapture(event.pointerId);
    held = { id: event.pointerId, width };
    pen.begin(brush, point(event));
  };
  canvas[MOVE] = (event) => {
    if (!holds(event)) return;
    const between = event.getCoalescedEvents?.() ?? [];
    pen.extend((between.length ? between : [event]).map(point));
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    if (holds(event)) pen.end();
  };
}

/** A ring as wide as the stroke will be. */
export function showCursor(canvas, width) {
  const scale = Math.min(canvas.clientWidth, canvas.clientHeight) / UNIT;
  const radius = Math.min(60, Math.max(2.5, (width * scale) / 2));
  const centre = Math.ceil(radius) + 2;
  const ring = (colour, thickness) =>
    `<circle cx="${centre}" cy="${centre}" r="${radius}" fill="none" stroke="${colour}" stroke-width="${thickness}"/>`;
  const svg = `<svg xmlns="http://www.w3.org/2000/svg" width="${2 * centre}" height="${2 * centre}">
    ${ring("white", 3)}${ring("black", 1.25)}</svg>`;
  canvas.style.cursor = width ? `url("data:image/svg+xml,${encodeURIComponent(svg)}") ${centre} ${centre}, crosshair` : "crosshair";
}

/** The key of a shortcut, in lower case; null while the user is typing. */
export function shortcut(event) {
  if (event.target.matches("textarea, [type=text], [type=number], dialog, dialog *") || event.altKey || !event.key) return null;
  // On a keyboard of another alphabet, a shortcut is known by its place.
  return (/^[ -~]+$/.test(event.key) ? event.key : event.code.replace("Key", "")).toLowerCase();
}
