"use strict";

const byName = new Intl.Collator("en", { numeric: true }).compare;

/** A cell without a figure comes last in either direction. */
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = heading.classList.contains("figure")
    ? ({ dataset: a }, { dataset: b }) => !a.value - !b.value || sign * (a.value - b.value) || 0
    : (a, b) => sign * byName(a.textContent, b.textContent);
  body.append(...[...body.rows].sort((a, b) => compare(a.cells[heading.cellIndex], b.cells[heading.cellIndex])));
}

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

function counted(number, lines) {
  const more = lines > 1 ? " Click it again, or press Enter, for the next." : "";
  return `Source line ${number} has ${lines} ${lines === 1 ? "line" : "lines"} here.${more}`;
}

let linesMade = 0;

/** Lines of code, each with the source line that it comes from. It is one stop for the Tab key. */
class Pane {
  constructor(element, choose) {
    this.element = element;
    element.setAttribute("role", "listbox");
    element.setAttribute("aria-multiselectable", "true");
    element.addEventListener("click", (event) => {
      const line = event.target.closest(".linked");
      if (line && getSelection().isCollapsed) choose(this, line);
    });
    element.addEventListener("keydown", (event) => {
      const line = this.lineFor(event.key);
      if (!line || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      choose(this, line);
      this.reveal(line);
    });
  }

  fill(texts, origins) {
    const code = document.createElement("code");
    this.lines = texts.map((text, at) => {
      const line = code.appendChild(document.createElement("span"));
      Object.assign(line, { id: `line-${linesMade++}`, className: "line", textContent: text });
      line.setAttribute("role", "option");
      line.dataset.number = origins[at] || "";
      return line;
    });
    this.element.replaceChildren(code);
    this.point(null);
  }

  link(numbers) {
    for (const line of this.lines) line.classList.toggle("linked", numbers.has(Number(line.dataset.number)));
  }

  lineFor(key) {
    const stops = this.lines.filter((line) => line === this.cursor || line.classList.contains("linked"));
    const at = stops.indexOf(this.cursor);
    return stops[{ ArrowDown: at + 1, ArrowUp: Math.max(at - 1, 0), Enter: at, Home: 0, End: stops.length - 1 }[key]];
  }

  /** Returns the lines that come from that source line. */
  mark(number) {
    const marked = this.lines.filter((line) => line.dataset.number === number);
    for (const line of this.element.querySelectorAll("[aria-selected]")) line.removeAttribute("aria-selected");
    for (const line of marked) line.setAttribute("aria-selected", "true");
    return marked;
  }

  point(line) {
    this.cursor?.classList.remove("cursor");
    this.cursor = line;
    line?.classList.add("cursor");
    this.element.setAttribute("aria-activedescendant", line?.id ?? "");
  }

  /** Scrolls the pane alone, and only if it has to. */
  reveal(line) {
    const { scrollTop, clientHeight } = this.element;
    if (line.offsetTop < scrollTop || line.offsetTop + line.offsetHeight > scrollTop + clientHeight) {
      this.element.scrollTop = line.offsetTop - clientHeight / 3;
    }
  }
}

/** A version's source beside its IR. It is built when the version is first opened. */
class Viewer {
  constructor(version) {
    const find = (selector) => version.querySelector(selector);
    const choose = (pane, line) => {
      this.choose(pane, line);
      find(".panes").scrollIntoView({ block: "nearest" });
    };
    const texts = find(".source").textContent.replace(/\n$/, "").split("\n");
    this.source = new Pane(find(".source"), choose);
    this.source.fill(texts, texts.map((_, at) => at + 1));
    for (const button of version.querySelectorAll("button[data-line]")) {
      button.addEventListener("click", () => this.goTo(this.source.lines[button.dataset.line - 1]));
    }
    if (!find(".ir")) return;
    this.ir = new Pane(find(".ir"), choose);
    this.ir.fill([], []);
    [this.kernel, this.stage, this.status] = [".kernel", ".stage", "[role=status]"].map(find);
    this.kernel.addEventListener("change", () => this.showKernel());
    this.stage.addEventListener("change", () => this.showStage());
    this.showKernel();
  }

  async showKernel() {
    const option = this.kernel.selectedOptions[0];
    const stages = await unpack(option.dataset.packed);
    if (!option.selected) return;
    const wanted = this.stage.value || "ttgir";
    this.stages = stages;
    this.stage.replaceChildren(
      ...Object.keys(stages).map((name) => new Option(name.toUpperCase(), name, false, name === wanted)),
    );
    this.showStage();
  }

  showStage() {
    const { texts, origins } = this.stages[this.stage.value] ?? { texts: [], origins: [] };
    const numbers = new Set(origins.filter((number) => number > 0 && number <= this.source.lines.length));
    this.ir.fill(texts, origins);
    this.ir.link(numbers);
    this.source.link(numbers);
    this.status.textContent = "Click a line with a bar, on either side, or move by the up and down keys.";
    if (this.source.cursor) this.choose(this.source, this.source.cursor);
    if (numbers.size && !numbers.has(Number(this.source.cursor?.dataset.number))) {
      this.source.reveal(this.source.lines[Math.min(...numbers) - 1]);
    }
  }

  choose(pane, line) {
    const number = line.dataset.number;
    const again = line === pane.cursor;
    pane.point(line);
    for (const each of [this.source, this.ir].filter(Boolean)) {
      const marked = each.mark(number);
      if (each === this.ir) this.status.textContent = counted(number, marked.length);
      if (each === pane || !marked.length) continue;
      const next = (again && marked[marked.indexOf(each.cursor) + 1]) || marked[0];
      each.point(next);
      each.reveal(next);
    }
  }

  goTo(line) {
    if (!line) return;
    this.choose(this.source, line);
    this.source.element.focus();
    this.source.reveal(line);
  }
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
for (const version of document.querySelectorAll(".version")) {
  if (version.querySelector(".source")) version.addEventListener("toggle", () => new Viewer(version), { once: true });
}

/** A link to a version opens it, also when that link has been followed before. */
function openVersion(hash) {
  document.getElementById(decodeURIComponent(hash.slice(1)))?.closest(".version")?.setAttribute("open", "");
}
document.addEventListener("click", (event) => openVersion(event.target.closest("a")?.hash ?? ""));
openVersion(location.hash);
