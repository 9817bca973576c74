// The editor, and read-only code listings with the same syntax colours. Both use CodeMirror.

import { make } from "./dom.js";
import * as cm from "./vendor/codemirror.js";

const COLOURED_CHARS = 50_000;
const { tags } = cm;

const colours = cm.tagHighlighter([
  { tag: tags.keyword, class: "keyword" },
  { tag: [tags.string, tags.escape], class: "string" },
  { tag: [tags.number, tags.bool, tags.null], class: "number" },
  { tag: tags.comment, class: "comment" },
  { tag: [tags.variableName, tags.propertyName, tags.definition(tags.variableName)].map(tags.function), class: "call" },
]);

const FOR_CODE = [
  cm.pythonLanguage,
  cm.syntaxHighlighting(colours),
  cm.indentUnit.of("    "),
  cm.indentOnInput(),
  cm.bracketMatching(),
];
const FOR_PROSE = [cm.EditorView.contentAttributes.of({ spellcheck: "true", autocapitalize: "on" })];

export function listing(source) {
  const element = make("pre", "code listing");
  if (source.length > COLOURED_CHARS) element.append(source);
  else {
    const put = (text, style) => element.append(style ? make("span", style, text) : text);
    cm.highlightCode(source, cm.pythonLanguage.parser.parse(source), colours, put, () => put("\n"));
  }
  return element;
}

export class Editor {
  #kind = new cm.Compartment();
  /** Whether the focus has come from another control, and the user has not yet typed or clicked here. */
  #isPassingThrough = false;

  constructor(element, { onSubmit, onLeave, onChange }) {
    const bind = (key, action) => ({ key, run: () => (action(), true) });
    this.element = element;
    this.view = new cm.EditorView({
      parent: element,
      extensions: [
        cm.keymap.of([bind("Shift-Enter", onSubmit), bind("Mod-Enter", onSubmit), bind("Escape", onLeave)]),
        cm.keymap.of([{ key: "Tab", run: () => this.#indent(), shift: () => this.#dedent() }]),
        this.#kind.of([]),
        cm.keymap.of([...cm.defaultKeymap, ...cm.historyKeymap]),
        cm.history(),
        cm.EditorView.lineWrapping,
        cm.EditorView.cspNonce.of(element.dataset.nonce),
        cm.EditorView.contentAttributes.of({ "aria-label": "Code or question", "aria-describedby": "keys" }),
        cm.EditorView.updateListener.of((update) => update.docChanged && onChange()),
        cm.EditorView.updateListener.of((update) => update.selectionSet && (this.#isPassingThrough = false)),
        cm.EditorView.domEventHandlers({ focus: (event) => void (this.#isPassingThrough = event.relatedTarget !== null) }),
        // A dropped file is uploaded to the working folder. Stop the editor from pasting its text as well.
        cm.EditorView.domEventHandlers({ drop: (event) => event.dataTransfer.files.length > 0 }),
      ],
    });
  }

  get text() {
    return this.view.state.doc.toString();
  }

  set text(text) {
    const insert = this.view.state.toText(text);
    this.view.dispatch({ changes: { from: 0, to: this.view.state.doc.length, insert }, selection: { anchor: insert.length } });
  }

  setKind(isCode, placeholder) {
    this.element.classList.toggle("prose", !isCode);
    this.view.dispatch({ effects: this.#kind.reconfigure([isCode ? FOR_CODE : FOR_PROSE, cm.placeholder(placeholder)]) });
  }

  // These two return false to leave the key to the browser, which then moves the focus.

  #indent() {
    return this.#isEditingCode && cm.indentWithTab.run(this.view);
  }

  #dedent() {
    const before = this.text;
    return this.#isEditingCode && cm.indentWithTab.shift(this.view) && this.text !== before;
  }

  get #isEditingCode() {
    return !this.#isPassingThrough && !this.element.classList.contains("prose") && this.text !== "";
  }
}
