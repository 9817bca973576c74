// Shows one cell's output. The output is not trusted, so its HTML and scripts go only into sandboxed frames, and its
// pictures, including SVG, only into <img>.

import { button, count, make, save } from "./dom.js";
import { pictureOfChart, showInFrame } from "./frames.js";
import { Markdown } from "./markdown.js";
import { Terminal } from "./terminal.js";

const MAX_BLOCKS = 200;
const MAX_CHARS = 100_000;
const OPEN_TRACEBACK_LINES = 12;
const CHART = /^application\/vnd\.(plotly|vega)(?:-?lite)?\.v\d+[+.]json$/;

/** For each display id, the blocks that show it. A cell can update a display that an earlier cell made. */
const displays = new Map();

function clipped(text) {
  return text.length > MAX_CHARS ? `${text.slice(0, MAX_CHARS)}\n[the rest is not shown]` : text;
}

function decoded(base64) {
  return Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
}

function saveButton(extension, getContent) {
  return make("span", "tools", button("quiet", "Save", async () => save(await getContent(), `plot.${extension}`)));
}

function showPicture(block, { content_type, content_format, content, data, metadata }) {
  const isSvg = content_type !== "image";
  const type = isSvg ? "image/svg+xml" : content_format.replace("base64.", "image/");
  const src = isSvg ? `data:${type},${encodeURIComponent(data[type])}` : `data:${type};base64,${content}`;
  const image = Object.assign(make("img"), { src, alt: String(data["text/plain"] ?? "Image") });
  if (metadata[type]?.width) image.width = metadata[type].width;
  block.classList.add("picture", "with-tools");
  block.replaceChildren(image, saveButton(type.match(/\/(\w+)/)[1], () => (isSvg ? data[type] : decoded(content))));
}

function showChart(block, type, spec) {
  block.classList.add("chart", "with-tools");
  showInFrame(block, { library: CHART.exec(type)[1], spec });
  block.append(saveButton("png", async () => decoded(await pictureOfChart(block))));
}

/** Put an event's content into a block, in the richest form that the page can show. */
function fill(block, event) {
  const { content, content_type, content_format, data } = event;
  const chartType = Object.keys(data).find((type) => CHART.test(type));
  const markdown = data["text/markdown"] ?? data["text/latex"];
  block.className = "block";
  if (chartType) return showChart(block, chartType, data[chartType]);
  if (content_format === "html") return showInFrame(block, { html: content });
  if (content_format === "javascript") return showInFrame(block, { script: content });
  block.style.flexBasis = "";
  if (content_type === "image" || typeof data["image/svg+xml"] === "string") return showPicture(block, event);
  const isMarkdown = typeof markdown === "string";
  block.replaceChildren(isMarkdown ? new Markdown(markdown, { allowHtml: true }).element : make("pre", "value", clipped(content)));
}

/** Show an exception's message, with its traceback below. A long traceback starts folded. */
function exception({ content, metadata: { ename, evalue } }) {
  const traceback = clipped(content).replace(/^-{20,}\n/, "");
  const details = make("details", "", make("summary", "", "Traceback"), make("pre", "traceback", traceback));
  details.open = traceback.split("\n").length <= OPEN_TRACEBACK_LINES;
  return make("div", "exception", make("p", "message", make("b", "", ename), evalue ? `: ${clipped(evalue)}` : ""), details);
}

export class Output {
  element = make("div", "output");
  #terminal = null;
  #isClearDue = false;
  #note = make("div", "omitted");
  #dropped = 0;

  add(event) {
    const earlier = (displays.get(event.display_id) ?? []).filter((block) => block.isConnected);
    for (const block of earlier) fill(block, event);
    if (event.msg_type === "update_display_data") return;
    if (event.msg_type === "clear_output" && event.metadata.wait) {
      this.#isClearDue = true;
      return;
    }
    if (event.msg_type === "clear_output" || this.#isClearDue) this.#clear();
    if (event.metadata.note) {
      this.remark(event.content.trim().slice(1, -1));
    } else if (event.msg_type === "stream") {
      const terminal = this.#terminal ?? new Terminal();
      if (!this.#terminal) this.#append(terminal.element);
      this.#terminal = terminal;
      terminal.write(event.content, event.stream);
    } else if (event.msg_type === "error") {
      this.#append(exception(event));
    } else if (event.msg_type !== "clear_output") {
      const block = make("div");
      fill(block, event);
      this.#append(block);
      if (event.display_id) displays.set(event.display_id, [...earlier, block]);
    }
  }

  remark(text) {
    this.#append(make("p", "remark", text));
  }

  #clear() {
    this.element.replaceChildren();
    this.#terminal = null;
    this.#isClearDue = false;
    this.#dropped = 0;
  }

  #append(block) {
    this.#terminal = null;
    this.element.append(block);
    if (this.element.childElementCount <= MAX_BLOCKS) return;
    this.element.prepend(this.#note);
    this.#note.nextSibling.remove();
    this.#note.textContent = `${count(++this.#dropped, "earlier output")} not shown`;
  }
}
