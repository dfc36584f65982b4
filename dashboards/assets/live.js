// Every request to the server starts here. So only the visible tab is computed, a hidden page costs the job
// nothing, and nothing is asked of a server that has gone.
(() => {
  const choices = { window: null };
  const asked = {};
  let tab = "timeline";
  let version = 0;
  let serial = 0;
  let gone = false;
  let listening = null;

  const byId = (id) => document.getElementById(id);
  const set = (id, props) => window.dash_clientside.set_props(id, props);

  function ask(force = false) {
    const sent = { ...choices, log: tab === "explain" ? choices.log : null };
    const key = JSON.stringify([sent, tab === "explain" ? version > 0 : version]);
    if (gone || !version || (key === asked[tab] && !force)) return;
    asked[tab] = key;
    set(`${tab}-request`, { data: { ...sent, serial: ++serial } });
  }

  function open(name) {
    tab = name;
    for (const panel of document.querySelectorAll(".panel")) panel.classList.toggle("open", panel.id === `${tab}-tab`);
    for (const button of document.querySelectorAll(".opener")) button.classList.toggle("open", button.value === tab);
    ask();
  }

  function select(range) {
    if (gone) return;
    choices.window = range;
    document.body.classList.toggle("zoomed", Boolean(range));
    if (range) {
      const digits = Math.min(6, Math.max(0, 2 - Math.floor(Math.log10(range[1] - range[0]))));
      byId("selection").textContent = `${range[0].toFixed(digits)} s to ${range[1].toFixed(digits)} s`;
    }
    ask(true);
  }

  // One open response carries each new version's number. Its end means that the server has ended.
  async function listen() {
    const own = (listening = new AbortController());
    try {
      const response = await fetch("updates", { signal: own.signal });
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let text = "";
      for (let part = await reader.read(); response.ok && !part.done; part = await reader.read()) {
        const messages = (text + part.value).split("\n\n");
        text = messages.pop();
        const newest = Number(messages.pop()?.replace("data: ", ""));
        if (newest > version) {
          version = newest;
          ask();
          set("header-request", { data: version });
        }
      }
    } catch {
      // A broken connection is treated as its end.
    }
    if (!own.signal.aborted) {
      gone = true;
      document.body.classList.add("gone");
    }
  }

  function start() {
    if (listening) return;
    if (!byId("timeline-tab")) return void setTimeout(start, 10);
    history.replaceState(null, "", location.pathname); // the cookie has the token now, so screenshots need not
    open(tab);
    listen();
    document.addEventListener("visibilitychange", () => {
      listening.abort();
      if (!document.hidden && !gone) listen();
    });
    document.addEventListener("zoom", ({ detail }) => select(detail));
    document.addEventListener("click", ({ target }) => {
      if (target.matches(".opener")) open(target.value);
      if (target.id === "whole-run") select(null);
      if (target.id === "slowest") {
        const range = byId("timeline-figure").layout?.meta?.slowest;
        if (range) select([...range]);
      }
    });
  }

  function choose() {
    for (const { id, value } of window.dash_clientside.callback_context.inputs_list) choices[id] = value;
    ask();
  }

  window.dash_clientside = { ...window.dash_clientside, live: { start, choose } };
})();
