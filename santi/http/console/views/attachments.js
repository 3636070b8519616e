// Images and files: those attached to an unsent message, and those of a sent one.

import { useAction } from "../actions.js";
import { html, Icon } from "../ui.js";
import { useRef, useState } from "../vendor/preact-hooks.js";
import { buildDataUrl, isImagePart, Thumbnail } from "./images.js";

const MAX_TOTAL_MIB = 11; // In base64, this fits the server's 16 MiB limit on a request body.
const MAX_FILE_COUNT = 99; // A message has at most 100 parts.
const IMAGE_SIGNATURES = {
  "image/png": /^\x89PNG/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/gif": /^GIF8[79]a/,
  "image/webp": /^RIFF.{4}WEBP/s,
};
// Any sender can write this text, so the name, which is displayed, is its only free-form part.
const STORED_FILE_TEXT = new RegExp(
  String.raw`^Attached file \(strand:// is \$SANTI_STRAND_MEMORY_DIR/\): ` +
  "(strand://attachments/[0-9a-f]+/([^/\\n]{1,255}))$");

// By strand id. They exceed the quota of session storage, so the browser confirms a reload instead.
const unsentFiles = new Map();
addEventListener("beforeunload", (event) => void (unsentFiles.size && event.preventDefault()));

export const discardAttachments = (strandId) => unsentFiles.delete(strandId);

/** The files of a strand's unsent message. `formProps` makes a form accept a paste and a drop. */
export function useAttachments(strandId) {
  const [, rerender] = useState();
  const { run, busy } = useAction();
  const queue = useRef([]).current;
  const getFiles = () => unsentFiles.get(strandId) ?? [];
  function setFiles(files) {
    if (files.length) unsentFiles.set(strandId, files);
    else discardAttachments(strandId);
    rerender({});
  }
  async function loadFiles(added) {
    checkLimits([...getFiles(), ...added]);
    const loaded = await Promise.all(added.map(readAttachment));
    setFiles([...getFiles(), ...loaded]);
  }
  function addFiles(added) {
    queue.push(added);
    // `run` ignores this call if one is in progress, which then loads the queued files too.
    run(async () => {
      const errors = [];
      while (queue.length) await loadFiles(queue.shift()).catch((error) => errors.push(error));
      if (errors.length) throw errors[0];
    });
  }
  function handleTransfer(event) {
    const { files, types } = event.clipboardData ?? event.dataTransfer;
    // Text copied from an office application also carries an image of itself.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    addFiles([...files]);
  }
  const onDragOver = (event) =>
    void (event.dataTransfer.types.includes("Files") && event.preventDefault());
  return {
    files: getFiles(),
    isLoading: busy,
    addFiles,
    removeFiles: (removed) => setFiles(getFiles().filter((file) => !removed.includes(file))),
    formProps: { onPaste: handleTransfer, onDrop: handleTransfer, onDragOver },
  };
}

function checkLimits(files) {
  const totalBytes = files.reduce((sum, file) => sum + file.size, 0);
  if (totalBytes <= MAX_TOTAL_MIB * 2 ** 20 && files.length <= MAX_FILE_COUNT) return;
  throw new Error(`A message takes at most ${MAX_FILE_COUNT} files, of ${MAX_TOTAL_MIB} MiB in ` +
    "total. Send several messages, or put the files in the strand's directory.");
}

/** The content decides whether a file is an image, since its extension can be wrong. */
async function readAttachment(file) {
  const { name, size } = file;
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = () => reject(new Error(`${name} cannot be read. Attach a regular file.`));
    reader.readAsDataURL(file);
  });
  const data = reader.result.split(";base64,")[1] ?? "";
  const header = atob(data.slice(0, 16));
  const [mimeType] = Object.entries(IMAGE_SIGNATURES).find(([, each]) => each.test(header)) ?? [];
  const fields = mimeType ? { type: "image", mime_type: mimeType } : { type: "file", name };
  const part = { ...fields, data_base64: data };
  const [key] = crypto.getRandomValues(new Uint32Array(1));
  return { key, name, size, part, previewUrl: mimeType && buildDataUrl(part) };
}

/** The list of unsent files, and the button that adds to it. */
export function AttachmentControls({ files, addFiles, removeFiles }) {
  const input = useRef();
  function handleChange({ target }) {
    addFiles([...target.files]);
    target.value = ""; // Selecting the same file again is then a change.
  }
  return html`
    ${files.length > 0 && html`<ul class="attachments" aria-label="Attachments">
      ${files.map((file) => html`<li class="chip" key=${file.key}>
        ${file.previewUrl ? html`<img alt="" src=${file.previewUrl} />` : html`<${Icon} name="file" />`}
        <span>${file.name}</span>
        <button type="button" class="quiet" aria-label="Remove ${file.name}"
          onClick=${() => removeFiles([file])}><${Icon} name="close" /></button>
      </li>`)}
    </ul>`}
    <input type="file" multiple hidden ref=${input} onChange=${handleChange} />
    <button type="button" class="icon-button" aria-label="Attach files" title="Attach files"
      onClick=${() => input.current.click()}><${Icon} name="attach" /></button>`;
}

/** A sent message's text, images and files. The server replaces each file with its path. */
export function MessageContent({ parts }) {
  const { files = [], images = [], texts = [] } = Object.groupBy(parts, (part) => {
    if (isImagePart(part)) return "images";
    return STORED_FILE_TEXT.test(part.text) ? "files" : "texts";
  });
  const renderFile = ([, path, name]) => html`
    <span class="chip" title=${path}><${Icon} name="file" /><span>${name}</span></span>`;
  return html`
    <div class="plain">${texts.map((part) => part.text).join("\n")}</div>
    ${files.length + images.length > 0 && html`<div class="attachments">
      ${images.map((part) => html`<${Thumbnail} part=${part} label="Attached image" />`)}
      ${files.map((part) => renderFile(part.text.match(STORED_FILE_TEXT)))}
    </div>`}`;
}
