// What every page's menus and forms do.
function closeMenus(keep = () => false) {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (keep(menu)) continue;
    if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
    menu.open = false;
  }
}

addEventListener("click", (event) => {
  // The second click of two may land on a button of the page that the first one led to.
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
  closeMenus((menu) => menu.contains(event.target) && !event.target.matches("a"));
});
addEventListener("keydown", (event) => event.key === "Escape" && closeMenus());
addEventListener("formdata", ({ target, formData }) => {
  // A filter that is left at "every" stays out of the address.
  if (!target.matches(".filters")) return;
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});
