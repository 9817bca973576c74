// How an undo went: what remains, and the files that it set aside.

import { make } from "./dom.js";

const LISTED = 50;

function reasons(byName, what) {
  return Object.entries(byName ?? {}).map(([name, reason]) => `${name} ${what}: ${reason}`);
}

/** A sentence for each thing that did not go back. */
export function leftBehind({ missing, uncopied, files_left, remaining = [] }) {
  return [
    ...reasons(missing, "did not come back"),
    ...reasons(uncopied, "was not rolled back"),
    ...reasons(files_left, "was left as it is"),
    ...remaining,
  ];
}

/** Older servers stored their events without `complete`. */
export function isComplete(report) {
  return report.complete ?? !leftBehind(report).length;
}

/** A preview's changes repeat its report in `unknown`, and the page shows the report apart. */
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

/** No boxes for a report that has nothing to say. */
export function showReport(report, title = "Not fully undone. This remains:") {
  const kept = Object.entries(report.kept ?? {}).map(([path, place]) => `${path} → ${place}`);
  return [
    ...box("remains", title, leftBehind(report)),
    ...box("kept", "Someone else may have written these files, so their other version is kept:", kept),
  ];
}
