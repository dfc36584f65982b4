// Draws the figures that the server sends. dcc.Graph would also draw each hidden, empty one while the page loads,
// and draw again after each zoom.
(() => {
  const plotly = new Promise((resolve) => {
    if (window.Plotly) resolve();
    else document.getElementById("plotly").addEventListener("load", resolve);
  });
  const waiting = new Map();

  // A figure can be drawn only once its card is shown, and so has a width.
  const sizes = new ResizeObserver((entries) => entries.forEach(({ target }) => paint(target)));

  async function paint(plot) {
    await plotly;
    const figure = waiting.get(plot);
    const width = plot.clientWidth;
    if (!width) return;
    if (!figure) {
      if (plot.layout && plot.layout.width !== width) Plotly.relayout(plot, { width });
      return;
    }
    waiting.delete(plot);
    const first = !plot.layout;
    Plotly.react(plot, { ...figure, layout: { ...figure.layout, width } });
    if (first) plot.on("plotly_relayout", (change) => report(plot, change));
  }

  function report(plot, change) {
    if (!Object.keys(change).some((key) => key.startsWith("xaxis."))) return;
    const range = change["xaxis.autorange"] ? null : [...plot.layout.xaxis.range];
    plot.dispatchEvent(new CustomEvent("zoom", { bubbles: true, detail: range }));
  }

  function draw() {
    for (const { prop_id, value } of window.dash_clientside.callback_context.triggered) {
      const plot = document.getElementById(prop_id.replace("-drawing.data", "-figure"));
      plot.hidden = !value;
      if (!value) continue;
      waiting.set(plot, structuredClone(value)); // Plotly writes into a figure, and this one is Dash's
      sizes.observe(plot);
      paint(plot);
    }
  }

  window.dash_clientside = { ...window.dash_clientside, figures: { draw } };
})();
