const names = new Intl.Collator(undefined, { numeric: true });

function sortRows(table, header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";

  const compare = (a, b) => {
    if (!header.matches(".number")) return sign * names.compare(a.textContent, b.textContent);
    // Rows without a value stay last in both directions.
    const missing = !a.dataset.order - !b.dataset.order;
    return missing || sign * (a.dataset.order - b.dataset.order) || 0;
  };
  const index = header.cellIndex;
  const body = table.tBodies[0];
  body.append(...[...body.rows].sort((a, b) => compare(a.cells[index], b.cells[index])));
}

// Link text and the name of a row's baseline are omitted, because they would match every row.
const SEARCHED = ".name span, td:not(.number) > :not(.muted) span";

function filterRows(section, query) {
  const words = query.toLowerCase().split(/[\s,;/·]+/);
  for (const box of section.querySelectorAll(".tables > div")) {
    const verdict = box.querySelector("h3")?.textContent.split(":")[0] ?? "";
    for (const row of box.querySelectorAll("tbody tr")) {
      const texts = [...row.querySelectorAll(SEARCHED)].map((span) => span.textContent);
      const text = [verdict, ...texts].join(" ").toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
    box.hidden = box.matches(".titled") && !box.querySelector("tbody tr:not([hidden])");
  }
  const count = (selector) => section.querySelectorAll(selector).length;
  return `${count("tbody tr:not([hidden])")} of ${count("tbody tr")}`;
}

// Make every scroll position, including the last, start a column at the pinned column's edge.
function alignColumns(scroller, table) {
  table.style.paddingRight = "";
  const [pinned, ...others] = [...table.rows[0].cells].map((cell) => cell.getBoundingClientRect());
  const overflow = table.offsetWidth - scroller.clientWidth;
  const offsets = others.map((column) => column.left - others[0].left);
  const lastOffset = offsets.find((offset) => offset >= overflow) ?? overflow;
  if (overflow > 0) table.style.paddingRight = `${lastOffset - overflow}px`;
  scroller.style.scrollPadding = `${pinned.height}px 0 0 ${pinned.width}px`;
}

function revealTarget(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target?.matches("details")) target.open = true;
  if (target?.closest("[hidden]")) {
    const input = target.closest("section").querySelector("input");
    input.value = "";
    input.oninput();
  }
}

async function copyCode(button, code) {
  // The clipboard API needs a secure context and permission. A selection can be copied by hand.
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected: press Ctrl+C";
  }
}

// The controls come from here, so that a page without scripts shows none that do nothing.
for (const scroller of document.querySelectorAll(".interactive .scroll")) {
  const table = scroller.querySelector("table");
  const observer = new ResizeObserver(() => alignColumns(scroller, table));
  for (const header of table.tHead.rows[0].cells) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    button.onclick = () => sortRows(table, header);
    // Only for the keyboard: scrolling between mousedown and mouseup would cancel a click.
    button.onfocus = () => {
      if (button.matches(":focus-visible")) header.scrollIntoView({ block: "nearest", inline: "start" });
    };
    header.append(button);
    observer.observe(header);
  }
  addEventListener("resize", () => alignColumns(scroller, table));
}
for (const filter of document.querySelectorAll(".filter")) {
  const [input, output] = filter.children;
  input.oninput = () => (output.value = filterRows(filter.parentElement, input.value));
  input.oninput();
  // After Back, the browser restores the input's value late, and without an input event.
  addEventListener("pageshow", () => setTimeout(input.oninput));
  filter.hidden = false;
}
for (const code of document.querySelectorAll("details code")) {
  const button = document.createElement("button");
  button.onclick = () => copyCode(button, code);
  button.onblur = () => (button.textContent = "Copy");
  button.onblur();
  code.parentElement.before(button);
}
addEventListener("click", (event) => revealTarget(event.target.closest("a")?.hash ?? ""));
addEventListener("hashchange", () => revealTarget(location.hash));
revealTarget(location.hash);
