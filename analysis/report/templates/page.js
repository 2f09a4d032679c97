(() => {
  // Phones hide their scroll bars, so whatever is cut off says so.
  const watcher = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      const box = target.closest(".scroll");
      requestAnimationFrame(() => box.classList.toggle("cut", box.scrollWidth > box.clientWidth + 1));
    }
  });
  for (const part of document.querySelectorAll(".scroll, .scroll > *")) watcher.observe(part);
  addEventListener("beforeprint", () => {
    for (const details of document.querySelectorAll("details")) details.open = true;
  });
})();
