// Images in messages and in call results: thumbnails that open at full size.

import { get } from "../api.js";
import { Dialog, DialogButton } from "../forms.js";
import { ErrorMessage, html } from "../ui.js";
import { useEffect, useRef, useState } from "../vendor/preact-hooks.js";

export const isImagePart = (part) => /^image\/(png|jpeg|gif|webp)$/.test(part.mime_type);
export const buildDataUrl = (part) => `data:${part.mime_type};base64,${part.data_base64}`;

/** A thumbnail has a fixed size, so that loading it does not move the transcript. */
export function Thumbnail({ part, label }) {
  const renderImage = () => part && html`<img alt=${label} src=${buildDataUrl(part)} />`;
  const renderDialog = (onClose) => html`<${Dialog} title=${label} kind="viewer" onClose=${onClose}>
    <button type="button" onClick=${onClose}>Close</button>
    ${renderImage()}
  <//>`;
  return html`<${DialogButton} class="thumbnail" title="Open at full size"
    renderDialog=${renderDialog}>${renderImage()}<//>`;
}

/** The images are requested when they first scroll into view, since each can have megabytes. */
export function ResultImages({ result: { id, image_count: imageCount } }) {
  const [{ parts, error }, setState] = useState({});
  const container = useRef();
  useEffect(() => {
    const observer = new IntersectionObserver((records) => {
      if (!records.at(-1).isIntersecting) return;
      get(`results/${id}/images`).then(
        (parts) => (observer.disconnect(), setState({ parts: parts.filter(isImagePart) })),
        (error) => setState({ error }),
      );
    });
    observer.observe(container.current);
    return () => observer.disconnect();
  }, [id]);
  return html`<div class="attachments output" ref=${container}>
    ${Array.from({ length: imageCount }, (_, index) => html`
      <${Thumbnail} part=${parts?.[index]} label="Image from the call" />`)}
    <${ErrorMessage} error=${error} />
  </div>`;
}
