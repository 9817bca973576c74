// Shows printed text as a terminal would, with colours and overwritten lines. tqdm's text bars become progress bars.

import { count, make } from "./dom.js";

const MAX_ROWS = 1000;
const MAX_COLUMNS = 5000;
const REDRAW_MS = 30;
const CONTROL = /\x1b\[([0-?]{0,32})[ -/]{0,4}([@-~])|\x1b\][^\x07\x1b]{0,2048}(?:\x07|\x1b\\)|[\x00-\x08\x0a-\x1f]/g;
const UNFINISHED = /\x1b(?:\[[0-?]{0,32})?$/;
const PROGRESS = /^(.{0,200}?) *(\d{1,3})%\|[ #\d\u2588-\u258f]*\| *(\S+\/\S+ \[\d.*\]) *$/;

class Row {
  /** The line's pieces, each as `[text, CSS class]`. */
  spans = [];
  /** Whether the line was written after a carriage return. That tells a real tqdm bar from text that only looks like one. */
  isRedrawn = false;
  element = make("div");

  get text() {
    return this.spans.map(([text]) => text).join("");
  }

  slice(start, end = Infinity) {
    let offset = 0;
    return this.spans.flatMap(([text, style]) => {
      const part = text.slice(Math.max(0, start - offset), Math.max(0, end - offset));
      offset += text.length;
      return part ? [[part, style]] : [];
    });
  }

  put(column, text, style) {
    const before = this.slice(0, column);
    const gap = column - before.reduce((length, [part]) => length + part.length, 0);
    const after = this.slice(column + text.length);
    const start = before.at(-1)?.[1] === style ? before.pop()[0] : "";
    this.spans = [...before, [start + " ".repeat(gap) + text, style], ...after];
  }

  draw() {
    const bar = this.isRedrawn && PROGRESS.exec(this.text);
    this.element.className = bar ? "meter" : "";
    if (!bar) return this.element.replaceChildren(...this.spans.map(([text, style]) => make("span", style, text)));
    const progress = Object.assign(make("progress"), { max: 100, value: Number(bar[2]) });
    const label = bar[1].replace(/:$/, "");
    this.element.replaceChildren(make("b", "", label), progress, make("b", "", `${bar[2]}%`), make("span", "", bar[3].trim()));
  }
}

export class Terminal {
  #note = make("div", "omitted");
  element = make("div", "terminal", this.#note);
  #rows = [new Row()];
  #changed = new Set();
  #row = 0;
  #column = 0;
  #dropped = 0;
  #colour = "";
  #isBold = false;
  #hasReturned = false;
  #unfinished = "";
  #waiting = [];
  #pause = REDRAW_MS;

  write(text, stream) {
    const last = this.#waiting.at(-1);
    if (!last) setTimeout(() => this.#catchUp(), this.#pause);
    if (last?.stream === stream) last.text += text;
    else this.#waiting.push({ text, stream });
  }

  /** Draw the text that has arrived. Drawing is held to a fifth of the time, so that Stop still works during heavy output. */
  #catchUp() {
    const start = performance.now();
    for (const { text, stream } of this.#waiting.splice(0)) this.#interpret(this.#withoutScrolledPast(text), stream);
    this.#draw();
    this.#pause = Math.max(REDRAW_MS, 4 * (performance.now() - start));
  }

  /** Drop the lines of `text` that would be pushed out at once, since only the last MAX_ROWS are kept. */
  #withoutScrolledPast(text) {
    // If the text moves the cursor up, its lines may overwrite each other, so they cannot be counted this way.
    const lines = /\x1b\[\d*A/.test(text) ? [] : text.split("\n");
    if (lines.length <= MAX_ROWS + 1) return text;
    this.#dropped += lines.splice(1, lines.length - MAX_ROWS - 1).length;
    return lines.join("\n");
  }

  #interpret(chunk, stream) {
    let text = this.#unfinished + chunk;
    this.#unfinished = UNFINISHED.exec(text.slice(-40))?.[0] ?? "";
    text = text.slice(0, text.length - this.#unfinished.length);
    let position = 0;
    for (const match of text.matchAll(CONTROL)) {
      this.#put(text.slice(position, match.index), stream);
      this.#control(...match);
      position = match.index + match[0].length;
    }
    this.#put(text.slice(position), stream);
  }

  #put(text, stream) {
    if (!text || this.#column > MAX_COLUMNS) return;
    const room = MAX_COLUMNS - this.#column;
    const shown = text.length > room ? `${text.slice(0, room)} [the rest of this line is not shown]` : text;
    this.#current().put(this.#column, shown, `${this.#colour || stream}${this.#isBold ? " bold" : ""}`);
    this.#current().isRedrawn ||= this.#hasReturned;
    this.#column += shown.length;
  }

  #current() {
    this.#changed.add(this.#rows[this.#row]);
    return this.#rows[this.#row];
  }

  #control(sequence, parameters, letter) {
    if (!letter) this.#hasReturned = sequence === "\r";
    if (sequence === "\n") this.#lineFeed();
    else if (sequence === "\r") this.#column = 0;
    else if (sequence === "\b") this.#column = Math.max(0, this.#column - 1);
    else if (letter === "A") this.#row = Math.max(0, this.#row - (Number(parameters) || 1));
    else if (letter === "K") this.#current().spans = parameters === "2" ? [] : this.#current().slice(0, this.#column);
    else if (letter === "m") this.#style(parameters.split(";").map(Number));
  }

  #lineFeed() {
    this.#current();
    this.#column = 0;
    if (++this.#row < this.#rows.length) return;
    this.#rows.push(new Row());
    if (this.#rows.length <= MAX_ROWS) return;
    const oldest = this.#rows.shift();
    oldest.element.remove();
    this.#changed.delete(oldest);
    this.#row--;
    this.#dropped++;
  }

  #style(codes) {
    while (codes.length) {
      const code = codes.shift();
      if (code === 38 || code === 48) codes.splice(0, codes[0] === 5 ? 2 : 4);
      if (code === 0 || code === 1 || code === 22) this.#isBold = code === 1;
      if (code === 0 || code === 38 || code === 39) this.#colour = "";
      if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) this.#colour = `ansi${code % 10}`;
    }
  }

  #draw() {
    const followsEnd = this.element.scrollHeight - this.element.scrollTop - this.element.clientHeight < 30;
    for (const row of this.#changed) {
      row.draw();
      if (!row.element.parentNode) this.element.append(row.element);
    }
    this.#changed.clear();
    this.#note.textContent = this.#dropped ? `${count(this.#dropped, "earlier line")} not shown` : "";
    if (followsEnd) this.element.scrollTop = this.element.scrollHeight;
  }
}
