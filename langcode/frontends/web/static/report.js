// Shows the report of an undo: what could not be undone, and where other versions of files were kept.

import { make } from "./dom.js";

const LISTED = 50;

function reasons(byName, what) {
  return Object.entries(byName ?? {}).map(([name, reason]) => `${name} ${what}: ${reason}`);
}

/** Return a sentence for each thing that was not undone. */
export function leftBehind({ missing, uncopied, files_left, remaining = [] }) {
  return [
    ...reasons(missing, "did not come back"),
    ...reasons(uncopied, "was not rolled back"),
    ...reasons(files_left, "was left as it is"),
    ...remaining,
  ];
}

/** Whether everything was undone. Events that an older server stored have no `complete`, so it is worked out for them. */
export function isComplete(report) {
  return report.complete ?? !leftBehind(report).length;
}

/** Remove the report's sentences from a preview's `changes.unknown`, since the page shows the report separately. */
export function withoutReport(changes, { missing, uncopied, files_left, kept, remaining }) {
  const names = Object.keys({ ...missing, ...uncopied, ...files_left, ...kept });
  const isRepeat = (sentence) => remaining.includes(sentence) || names.some((name) => sentence.includes(`: ${name} (`));
  return { ...changes, unknown: changes.unknown.filter((sentence) => !isRepeat(sentence)) };
}

function box(className, title, sentences) {
  if (!sentences.length) return [];
  const rest = sentences.length > LISTED ? [`And ${(sentences.length - LISTED).toLocaleString("en")} more.`] : [];
  const lines = [...sentences.slice(0, LISTED), ...rest].map((sentence) => make("li", "", sentence));
  return [make("div", `warning ${className}`, make("b", "", title), make("ul", "", ...lines))];
}

/** Return the warning boxes for a report. There are none if everything was undone and nothing was kept. */
export function showReport(report, title = "Not fully undone. This remains:") {
  const kept = Object.entries(report.kept ?? {}).map(([path, place]) => `${path} → ${place}`);
  return [
    ...box("remains", title, leftBehind(report)),
    ...box("kept", "Someone else may have written these files, so their other version is kept:", kept),
  ];
}
