// The message that is being written: its text and its images.
"use strict";

// Every turn sends the chat's images again, and the server limits a body's size.
const MAX_IMAGE_SIDE = 2048, MAX_IMAGE_BYTES = 2 ** 20;
const SENT_AS_THEY_ARE = ["image/png", "image/jpeg"];

function complain(text) {
  showText($("#problem"), text);
}

function setMessage(text) {
  $("#message").value = text;
  fitMessage();
}

function fitMessage() {
  const box = $("#message");
  // Measuring resizes the log for a moment, which scrolls it.
  changeLog(() => {
    box.style.height = "auto";
    if (box.value) box.style.height = `${box.scrollHeight}px`;
  });
}

// Empties the composer. Null if there is nothing to send.
function takeDraft() {
  const text = $("#message").value;
  const images = [...$("#previews").querySelectorAll("img")].map(({ src, alt }) => ({ src, alt }));
  if (!text.trim() && !images.length) return null;
  setMessage("");
  $("#previews").replaceChildren();
  return { text, images };
}

// In front of whatever has been written since.
function restoreDraft({ text, images }) {
  setMessage([text, $("#message").value].filter(Boolean).join("\n"));
  $("#previews").prepend(...images.map(preview));
}

function preview(image) {
  const item = fromTemplate("#preview"), remove = $("button", item);
  Object.assign($("img", item), image);
  remove.setAttribute("aria-label", `Remove ${image.alt}`);
  remove.addEventListener("click", () => {
    item.remove();
    $("#message").focus();
  });
  return item;
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_IMAGE_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= MAX_IMAGE_BYTES && SENT_AS_THEY_ARE.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
  }
  const [width, height] = [bitmap.width, bitmap.height].map(side => Math.max(1, Math.round(side * scale)));
  const canvas = make("canvas", { width, height });
  // JPEG has no transparency, and would show it as black.
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

async function attach(files) {
  if ($("#attach").hidden) return complain("This model does not take images.");
  complain("");
  for (const file of [...files]) {
    try {
      $("#previews").append(preview({ src: await dataUrl(file), alt: file.name }));
    } catch {
      complain(`${file.name} is not an image that this browser can read.`);
    }
  }
  $("#message").focus();
}

$("#message").addEventListener("input", fitMessage);
addEventListener("resize", fitMessage);
$("#attach").addEventListener("click", () => $("#files").click());
$("#files").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";  // The same file can then be chosen again.
});
document.addEventListener("paste", event => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside the text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
// On the whole page, since the browser would leave the chat to show a file dropped beside it.
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, event => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    $("#chat").classList.toggle("dropping", type === "dragover" && !$("#attach").hidden);
    if (type === "drop") attach(event.dataTransfer.files);
  });
}
