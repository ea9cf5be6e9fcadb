// The running job's progress bar with its Cancel button, and the notice that an upload is being read.

import { $, make, setText } from "../dom.js";

const QUIET_MS = 1500;
const DOING = { open: "Loading", compare: "Starting", generate: "Generating", vary: "Varying", redo: "Redoing the part", extend: "Extending", enlarge: "Enlarging" };

export function connectProgress(workspace, renderer) {
  for (const [element, isForCompare] of [[$("progress"), false], [$("compare-progress"), true]]) {
    const [text, bar] = [make("span", { role: "status" }), make("progress")];
    element.append(text, make("button", { onclick: () => renderer.jobs.cancel() }, "Cancel"), bar);
    workspace.watch(
      ({ job }) => [(job?.kind === "compare") === isForCompare ? job : null],
      (job) => {
        // A live frame shows nothing until it is slow enough to report, then a bare bar, and after a while its words.
        element.hidden = !job || (job.kind === "frame" && !job.status);
        if (element.hidden) return;
        const { doing = DOING[job.kind], done, total } = job.status ?? {};
        const milliseconds = performance.now() - job.began;
        const extent = total ? `${done} of ${total}` : milliseconds >= 1000 && `${Math.floor(milliseconds / 1000)} s`;
        text.textContent = extent ? `${doing} · ${extent}` : doing;
        if (total) bar.value = done / total;
        else bar.removeAttribute("value");
        element.classList.toggle("slim", job.kind === "frame" && milliseconds < QUIET_MS);
      },
    );
  }
  workspace.watch(
    ({ reading }) => [reading],
    (name) => {
      $("reading").hidden = !name;
      setText($("reading-text"), name && `Reading ${name}`);
    },
  );
}
