// Lists the variables and files that a cell or an attempt changed, and its calls that cannot be undone.

import { count, make } from "./dom.js";

const LISTED = 50;
const SIGNS = { added: "+", changed: "~", removed: "−" };
const DIFF_STYLES = { "+": "added", "-": "removed", "@": "comment" };

/** Turn the parts of `text` that are in backticks into <code> elements. */
function withCode(text) {
  return text.split("`").map((part, place) => (place % 2 ? make("code", "", part) : part));
}

function row({ name, kind, summary, diff, loses_data }, noun) {
  const sign = Object.assign(make("b", `sign ${kind}`, SIGNS[kind]), { title: kind });
  const words = make("span", "", make("code", "name", name), noun, " ", ...withCode(summary || kind));
  if (loses_data) words.append(" ", make("span", "check failed", "loses data"));
  const lines = diff.split("\n").map((line) => make("div", DIFF_STYLES[line[0]], line));
  return make("li", "", sign, make("div", "", words, diff ? make("pre", "code diff", ...lines) : ""));
}

/** Return a folded list of the changes, or "" if there are none. With `isOpen` it is unfolded, and shown even if empty. */
export function showChanges(changes, { title = "Changed", isOpen = false } = {}) {
  if (!changes) return "";
  const { variables, files, calls, unknown } = changes;
  const all = [...variables, ...files];
  if (!all.length && !calls.length && !unknown.length && !isOpen) return "";
  const rows = [
    ...variables.slice(0, LISTED).map((change) => row(change, "")),
    ...files.slice(0, LISTED).map((change) => row(change, make("span", "noun", "file"))),
  ];
  const notes = [
    ...(all.length > rows.length ? [`And ${count(all.length - rows.length, "more change")}.`] : []),
    ...(calls.length ? [`Calls that cannot be undone: ${calls.join(", ")}.`] : []),
    ...unknown,
  ];
  const names = [...all.slice(0, LISTED).map(({ name }) => name), ...calls.map((name) => `${name}()`)];
  const summary = make("summary", "", title, make("span", "reason", names.join(", ") || (unknown.length ? "nothing that could be compared" : "nothing")));
  const element = make("details", "changes", summary, make("ul", "", ...rows), ...notes.map((note) => make("p", "remark", note)));
  element.open = isOpen || all.some((change) => change.loses_data);
  return element;
}
