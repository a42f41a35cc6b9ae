// Opens a figure at full size, in a dialog that scrolls where the screen is smaller.
function openFigureDialog(image) {
  const dialog = document.createElement("dialog");
  dialog.className = "figure-dialog";
  dialog.setAttribute("aria-label", "Enlarged figure");

  const closeButton = document.createElement("button");
  closeButton.textContent = "Close";
  const viewport = document.createElement("div");
  viewport.tabIndex = 0; // so that the arrow keys scroll it
  const enlargedImage = new Image();
  enlargedImage.src = image.src;
  enlargedImage.alt = image.alt;
  viewport.append(enlargedImage);
  dialog.append(closeButton, viewport);

  dialog.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  // Sphinx binds the arrow keys to the previous and next pages.
  dialog.addEventListener("keydown", (event) => event.stopPropagation());
  document.body.append(dialog);
  dialog.showModal();
}

document.addEventListener("DOMContentLoaded", () => {
  for (const image of document.querySelectorAll(".bd-article img")) {
    if (image.closest("a, button")) continue;
    const button = document.createElement("button");
    button.className = "figure-button";
    button.title = "Enlarge the figure";
    button.addEventListener("click", () => openFigureDialog(image));
    image.replaceWith(button);
    button.append(image);
  }
});
