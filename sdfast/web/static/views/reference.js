// The place for a reference picture. Its setting is a small data URL, or null.

import { $ } from "../dom.js";

export function connectReference(workspace) {
  $("remove-reference").onclick = () => workspace.set({ reference: null });
  workspace.watch(
    ({ settings, model }) => [settings.reference, model.about.reference],
    (reference, offered) => {
      if (reference) $("reference-picture").src = reference;
      $("reference-place").hidden = !offered && !reference;
      $("reference-unused").hidden = offered !== false;
      $("reference-picture").hidden = $("remove-reference").hidden = !reference;
      $("studio").classList.toggle("referenced", Boolean(reference));
    },
  );
}
