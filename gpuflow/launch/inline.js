// Finds the address under which this browser reaches the kernel's port, and shows it in a frame.
async ({ id, port, path, height }) => {
  const answers = (address, options) => fetch(`${address}${path}assets/icon.svg`, options);

  async function locate() {
    if (window.google?.colab) return new URL("/", await google.colab.kernel.proxyPort(port, { cache: false })).href;
    const settings = document.getElementById("jupyter-config-data");
    const base = settings ? JSON.parse(settings.textContent).baseUrl : document.body.dataset.baseUrl;
    if (base && (await answers(`${base}proxy/${port}/`)).ok) return `${base}proxy/${port}/`;
    const direct = `http://127.0.0.1:${port}/`;
    await answers(direct, { mode: "no-cors" });
    return direct;
  }

  const place = document.getElementById(id);
  try {
    const frame = Object.assign(document.createElement("iframe"), { title: "gpuflow", allow: "clipboard-write" });
    frame.src = (await locate()) + path;
    frame.style.cssText = `width: 100%; height: ${height}px; border: 0`;
    place.replaceChildren(frame);
  } catch {
    place.textContent =
      "The gpuflow dashboard cannot be reached. If the kernel was restarted, run this cell again. If Jupyter runs on " +
      "another machine, run `pip install jupyter-server-proxy` there and restart Jupyter.";
  }
}
