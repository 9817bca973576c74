// Shows Markdown and LaTeX. The server renders them to HTML and removes anything unsafe. As a second defence, the page's
// Content-Security-Policy blocks inline scripts.

import { requestJson } from "./api.js";
import { copyButton, make } from "./dom.js";
import { listing } from "./editor.js";

const MAX_CHARS = 200_000;
const PAUSE_MS = 150;

/** Requests go one at a time. Otherwise reloading a long session would use all of the browser's connections to the server. */
let queue = Promise.resolve();

export class Markdown {
  element = make("div", "markdown");
  #text = "";
  #isDue = false;
  #isRendered = false;

  constructor(text = "", { allowHtml = false } = {}) {
    this.allowHtml = allowHtml;
    this.text = text;
  }

  get text() {
    return this.#text;
  }

  /** The text is shown plain until the server has rendered it, and stays plain if the server does not answer. */
  set text(text) {
    this.#text = text;
    if (!this.#isRendered || !text.trim()) this.#showPlain();
    if (this.#isDue || !text.trim()) return;
    this.#isDue = true;
    setTimeout(() => (queue = queue.then(() => this.#render())), this.#isRendered ? PAUSE_MS : 0);
  }

  #showPlain() {
    this.element.replaceChildren(...(this.#text.trim() ? [make("p", "plain", this.#text.slice(0, MAX_CHARS))] : []));
  }

  async #render() {
    this.#isDue = false;
    if (!this.element.isConnected) return;
    const body = { text: this.#text.slice(0, MAX_CHARS), allow_html: this.allowHtml };
    const answer = await requestJson("POST", "markdown", body).catch(() => null);
    if (!answer || !this.#text.trim()) return this.#showPlain();
    this.#isRendered = true;
    this.element.innerHTML = answer.html;
    if (this.#text.length > MAX_CHARS) this.element.append(make("p", "omitted", "The rest is not shown."));
    for (const link of this.element.querySelectorAll("a")) link.target = "_blank";
    for (const code of this.element.querySelectorAll("pre > code")) {
      const source = code.textContent.trimEnd();
      const shown = /^(language-i?py.*)?$/.test(code.className) ? listing(source) : make("pre", "code listing", source);
      code.parentNode.replaceWith(make("div", "with-tools", shown, make("span", "tools", copyButton(source))));
    }
  }
}
