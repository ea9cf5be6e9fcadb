// The mask that is brushed over the picture, and the bar that redoes its part.

import { Layer } from "../canvas/layer.js";
import { connectPointer, showCursor } from "../canvas/pointer.js";
import { $ } from "../dom.js";
import { isReady } from "./retouch.js";

const EDGE = 5; // of the outline that a used mask leaves, so that its result can be seen
const GLANCE = 256; // pixels a side, at which the thinnest stroke still covers some whole

/** Pink, and the paler the lower its level. */
const colourOf = (level) => `hsl(326 100% ${100 - 41 * (0.25 + 0.75 * level)}%)`;

function outline(strokes) {
  const widened = (stroke) => ({ ...stroke, id: `${stroke.id}+`, points: stroke.points.map((value, i) => (i % 3 === 2 ? value + EDGE : value)) });
  const hollow = strokes.filter((stroke) => !stroke.erases).map((stroke) => ({ ...stroke, id: `${stroke.id}-`, erases: true }));
  return [...strokes.map(widened), ...hollow];
}

export function connectMask(workspace, renderer) {
  const layer = new Layer("mask", $("mask"));
  const width = () => $("mask-brush").valueAsNumber;
  const brushFor = (event, turned) => {
    const level = $("mask-level").valueAsNumber;
    return { layer: "mask", level, colour: colourOf(level), width: width(), erases: turned || event.altKey };
  };
  connectPointer($("mask"), brushFor, {
    isDown: () => Boolean(workspace.state.mask?.stroke),
    begin: workspace.beginMaskStroke,
    extend: workspace.continueMaskStroke,
    end: workspace.endMaskStroke,
    drop: workspace.dropMaskStroke,
  });
  $("mask-brush").oninput = () => showCursor($("mask"), width());
  new ResizeObserver($("mask-brush").oninput).observe($("mask"));
  $("undo-mask").onclick = () => workspace.undoMask();
  $("redo-part").onclick = () => renderer.edit("redo");
  $("part-prompt").onkeydown = ({ key, isComposing }) => key === "Enter" && !isComposing && $("redo-part").click();

  workspace.watch(
    (state) => [state.mask, state.mask && state.shown.size, isReady(state), state.settings.mask_feather],
    (mask, size, ready, feather) => {
      $("overlay").hidden = $("mask-bar").hidden = !mask;
      $("result").classList.toggle("masking", Boolean(mask));
      if (!mask) return;
      layer.replay(mask.used ? outline(mask.done) : mask.done, size, mask.stroke);
      $("overlay").classList.toggle("used", mask.used);
      $("overlay").style.setProperty("--feather", mask.used ? 0 : (feather * Math.min(...size)) / size[0]);
      // Its pixels decide, since an eraser may have taken all of it.
      const marked = mask.used || Boolean(mask.stroke) || layer.pixels(GLANCE, GLANCE).some((value, i) => i % 4 === 3 && value > 127);
      $("mask-hint").hidden = marked;
      $("redo-part").disabled = !ready || !marked || Boolean(mask.stroke);
      $("undo-mask").disabled = !mask.done.length;
    },
  );
}
