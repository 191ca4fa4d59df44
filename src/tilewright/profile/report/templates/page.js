// Pointing at a kernel, in the plot or in the table, lights it up in both.
const tip = document.getElementById("tip");

function light(target, on) {
  for (const twin of document.querySelectorAll(`[data-row="${target.dataset.row}"]`)) {
    twin.classList.toggle("lit", on);
  }
  tip.hidden = !(on && target.dataset.tip);
  if (tip.hidden) return;
  tip.textContent = target.dataset.tip;
  const dot = target.querySelector("circle").getBoundingClientRect();
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(dot.left, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${dot.bottom + 8}px`;
}

for (const target of document.querySelectorAll("[data-row]")) {
  for (const name of ["mouseenter", "focus"]) target.addEventListener(name, () => light(target, true));
  for (const name of ["mouseleave", "blur"]) target.addEventListener(name, () => light(target, false));
}
