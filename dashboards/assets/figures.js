// Draws the figures that the server sends. dcc.Graph would also draw each hidden, empty one while the page loads,
// and draw again after each zoom.
(() => {
  const plotly = new Promise((resolve) => {
    if (window.Plotly) resolve();
    else document.getElementById("plotly").addEventListener("load", resolve);
  });
  const NARROW = 700;
  const figures = new Map();
  const waiting = new Set();
  let dragging = false;

  // A figure can be drawn only once its card is shown, and so has a width.
  const sizes = new ResizeObserver((entries) => entries.forEach(({ target }) => paint(target)));

  async function paint(plot) {
    await plotly;
    const figure = figures.get(plot);
    const width = plot.clientWidth;
    if (!width || (!waiting.delete(plot) && plot.layout.width === width)) return;
    const narrow = width < NARROW;
    const { data, layout, config } = structuredClone(figure); // Plotly writes into a figure, and this one is Dash's
    const ownDrag = layout.xaxis?.selectable ? { dragmode: false } : {}; // see ranges.js
    Plotly.react(plot, data, { ...layout, ...ownDrag, ...(narrow ? forPhone(layout) : {}), width }, config);
    plot.classList.toggle("selectable", Boolean(layout.xaxis?.selectable));
    listKey(plot, narrow ? figure.key : []);
    plot.dispatchEvent(new Event("drawn", { bubbles: true }));
  }

  // Legends would cover the chart, and wide margins would leave no room for it.
  function forPhone({ margin, meta, annotations = [] }) {
    const left = meta?.lanes ? margin.l : Math.min(margin.l, 62); // lanes have long names
    return {
      showlegend: false,
      margin: { ...margin, l: left },
      annotations: annotations.map((title) => ({ ...title, xshift: -left, font: { size: 11 } })),
    };
  }

  function listKey(plot, entries) {
    if (!plot.nextElementSibling?.matches(".key")) plot.after(Object.assign(document.createElement("div"), { className: "key" }));
    plot.nextElementSibling.replaceChildren(
      ...entries.map(([name, colour]) => {
        const entry = document.createElement("span");
        const dot = Object.assign(document.createElement("i"), { className: "dot" });
        dot.style.background = colour;
        entry.append(dot, name);
        return entry;
      }),
    );
  }

  function show(plot, figure) {
    plot.hidden = !figure;
    if (!figure) return void listKey(plot, []);
    figures.set(plot, figure);
    waiting.add(plot);
    sizes.observe(plot);
    if (!dragging) paint(plot);
  }

  // Drawing a live update would break off a selection that is being dragged.
  document.addEventListener("pointerdown", ({ target }) => (dragging = Boolean(target.closest(".figure"))), true);
  for (const end of ["pointerup", "pointercancel"]) document.addEventListener(end, () => (dragging = false), true);

  function draw() {
    for (const { prop_id, value } of window.dash_clientside.callback_context.triggered) {
      show(document.getElementById(prop_id.replace("-drawing.data", "-figure")), value);
    }
  }

  window.dash_clientside = { ...window.dash_clientside, figures: { draw, show } };
})();
