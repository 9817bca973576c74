// A text area with transparent letters, over a coloured copy of its text.

import { make } from "./dom.js";

const COLOURED_CHARS = 50_000;
const INDENT = "    ";
const KEYWORDS =
  "and as assert async await break class continue def del elif else except finally for from global if import " +
  "in is lambda nonlocal not or pass raise return try while with yield";
const TOKEN = new RegExp(
  [
    /(?<comment>#.*)/,
    /(?<string>(?:\b[rbfuRBFU]{1,2})?(?:("""|''')[^]*?(?:\3|$)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?))/,
    /(?<number>\b(?:\d[\w.]*|True|False|None)\b)/,
    new RegExp(`(?<keyword>\\b(?:${KEYWORDS.replaceAll(" ", "|")})\\b)`),
    /(?<call>\b[A-Za-z_]\w*(?=\())/,
  ].map((part) => part.source).join("|"),
  "g",
);

export function coloured(source) {
  const fragment = new DocumentFragment();
  let position = 0;
  for (const match of source.slice(0, COLOURED_CHARS).matchAll(TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    fragment.append(source.slice(position, match.index), make("span", kind, match[0]));
    position = match.index + match[0].length;
  }
  fragment.append(source.slice(position));
  return fragment;
}

export class Editor {
  #isCode = true;

  constructor(element, onSubmit) {
    this.element = element;
    this.input = element.querySelector("textarea");
    this.input.addEventListener("input", () => this.#paint());
    this.input.addEventListener("keydown", (event) => {
      if (event.isComposing) return;
      if (event.key === "Enter" && (event.shiftKey || event.ctrlKey || event.metaKey)) onSubmit();
      else if (event.key === "Enter" && this.#isCode) this.#breakLine();
      else if (event.key === "Tab" && this.#isCode && this.text) this.#indent(event.shiftKey);
      else return;
      event.preventDefault();
    });
  }

  get text() {
    return this.input.value;
  }

  set text(text) {
    this.input.value = text;
    this.#paint();
  }

  setKind(isCode, placeholder) {
    this.#isCode = isCode;
    this.input.placeholder = placeholder;
    this.input.spellcheck = !isCode;
    this.element.classList.toggle("prose", !isCode);
    this.#paint();
  }

  #paint() {
    this.element.querySelector("pre").replaceChildren(this.#isCode ? coloured(this.text) : this.text, "\n");
  }

  #lineStart() {
    return this.text.slice(0, this.input.selectionStart).lastIndexOf("\n") + 1;
  }

  #breakLine() {
    const line = this.text.slice(this.#lineStart(), this.input.selectionStart);
    this.#type(`\n${line.match(/^[ \t]*/)[0]}${line.trimEnd().endsWith(":") ? INDENT : ""}`);
  }

  #indent(isBack) {
    const { selectionStart, selectionEnd } = this.input;
    if (selectionStart === selectionEnd && !isBack) return this.#type(INDENT);
    const start = this.#lineStart();
    const lines = this.text.slice(start, selectionEnd);
    const moved = isBack ? lines.replace(/^ {1,4}/gm, "") : lines.replace(/^(?=.)/gm, INDENT);
    if (moved === lines) return;
    this.input.selectionStart = start;
    this.#type(moved);
    if (selectionStart !== selectionEnd) this.input.selectionStart = start;
  }

  /** execCommand is the only way to change the text that the browser's own undo knows of. */
  #type(text) {
    document.execCommand(text ? "insertText" : "delete", false, text);
  }
}
