// Dash keeps the controls' values in sessionStorage, and draws nothing where a notebook's frame is denied that.
try {
  void window.sessionStorage;
} catch {
  const kept = new Map();
  const value = {
    getItem: (key) => kept.get(key) ?? null,
    setItem: (key, text) => kept.set(key, text),
    removeItem: (key) => kept.delete(key),
  };
  Object.defineProperty(window, "sessionStorage", { value });
}
