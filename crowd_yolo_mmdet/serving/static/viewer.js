// The scan with its boxes, and zooming and panning.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MAX_SCALE = 16;
const CAPTION_HEIGHT = 19;
// Dark enough for white text, and unlike the orange, green and blue of an X-ray scan.
const CLASS_COLORS = ["#d11f2f", "#8a2bc2", "#c8157f", "#46566b", "#8a4500", "#3b2fb8", "#7a1238", "#1c2430"];

/** The detections of a record, each with the `color` of its class. */
export function getColoredDetections({ detections, thresholds }) {
  const getColor = (category) => CLASS_COLORS.at(Object.keys(thresholds).indexOf(category) % CLASS_COLORS.length);
  return detections.map((detection) => ({ ...detection, color: getColor(detection.category) }));
}

export function formatDetection({ category, score }) {
  return `${category} ${Math.round(score * 100)}%`;
}

/** The corners of the oriented box if there is one, else of `bbox`, in image pixels. */
function getCorners({ bbox: [x, y, width, height], oriented_box: orientedBox }) {
  const [centerX, centerY, length, breadth, degrees] = orientedBox ?? [x + width / 2, y + height / 2, width, height, 0];
  const transform = new DOMMatrix().translate(centerX, centerY).rotate(degrees).scale(length / 2, breadth / 2);
  return [[-1, -1], [1, -1], [1, 1], [-1, 1]].map(([x, y]) => transform.transformPoint({ x, y }));
}

function intersects(first, second) {
  return first.left < second.right && second.left < first.right && first.top < second.bottom && second.top < first.bottom;
}

function contains(outer, inner) {
  return outer.left <= inner.left && inner.right <= outer.right && outer.top <= inner.top && inner.bottom <= outer.bottom;
}

export class Viewer {
  #viewport = document.getElementById("viewport");
  #stage = document.getElementById("stage");
  #image = document.getElementById("image");
  #boxes = document.getElementById("boxes");
  #placeholder = document.getElementById("placeholder");
  #detections = [];
  #transform = new DOMMatrix(); // from image pixels to viewport pixels
  #isFitted = true;

  /** `onNavigate` is called when the operator zooms or pans. */
  constructor(onNavigate) {
    this.onNavigate = onNavigate;
    const viewport = this.#viewport;
    viewport.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-event.deltaY / 500), this.#getPointerPosition(event));
    }, { passive: false });
    viewport.addEventListener("dblclick", (event) => {
      if (this.#isFitted) this.zoomBy(3, this.#getPointerPosition(event));
      else this.fitImage();
    });
    viewport.addEventListener("pointerdown", (event) => viewport.setPointerCapture(event.pointerId));
    viewport.addEventListener("pointermove", (event) => {
      if (!viewport.hasPointerCapture(event.pointerId) || this.#isFitted) return;
      this.#navigate(new DOMMatrix().translate(event.movementX, event.movementY).multiply(this.#transform));
    });
    new ResizeObserver(() => (this.#isFitted ? this.fitImage() : this.#render())).observe(viewport);
    document.fonts.addEventListener("loadingdone", () => this.#render());
  }

  /** `image` is a decoded image element; without one, `message` is shown. */
  showImage(image, detections, message) {
    URL.revokeObjectURL(this.#image.src);
    if (image) {
      Object.assign(image, { id: this.#image.id, alt: this.#image.alt, draggable: false });
      this.#image.replaceWith(image);
      this.#image = image;
    }
    this.#image.hidden = !image;
    this.#placeholder.hidden = Boolean(image);
    this.#placeholder.textContent = message;
    this.#detections = image ? detections : [];
    this.fitImage();
  }

  setBoxesVisible(isVisible) {
    this.#boxes.toggleAttribute("hidden", !isVisible);
  }

  setEnhanced(isEnhanced) {
    this.#viewport.classList.toggle("enhanced", isEnhanced);
  }

  fitImage() {
    this.#isFitted = true;
    this.#transform = this.#getFittingTransform(this.#getImageBounds());
    this.#render();
  }

  zoomBy(factor, { x, y } = { x: this.#viewport.clientWidth / 2, y: this.#viewport.clientHeight / 2 }) {
    const scale = Math.min(this.#transform.a * factor, MAX_SCALE);
    if (scale <= this.#getFittingTransform(this.#getImageBounds()).a) return this.fitImage();
    const ratio = scale / this.#transform.a;
    this.#navigate(new DOMMatrix().scale(ratio, ratio, 1, x, y).multiply(this.#transform));
  }

  zoomToDetection({ bbox: [x, y, width, height] }) {
    const margin = Math.max(width, height, 60) / 2;
    this.#navigate(this.#getFittingTransform([x - margin, y - margin, width + 2 * margin, height + 2 * margin]));
  }

  #getImageBounds() {
    return [0, 0, this.#image.naturalWidth || 1, this.#image.naturalHeight || 1];
  }

  #getPointerPosition(event) {
    const { left, top } = this.#viewport.getBoundingClientRect();
    return { x: event.clientX - left, y: event.clientY - top };
  }

  #getFittingTransform([x, y, width, height]) {
    const { clientWidth, clientHeight } = this.#viewport;
    return new DOMMatrix()
      .translate(clientWidth / 2, clientHeight / 2)
      .scale(Math.min(clientWidth / width, clientHeight / height, MAX_SCALE))
      .translate(-x - width / 2, -y - height / 2);
  }

  #navigate(transform) {
    if (this.#image.hidden) return;
    this.#isFitted = false;
    this.#transform = transform;
    this.#render();
    this.onNavigate();
  }

  // Boxes are drawn in viewport pixels, so that lines and captions keep their size at any zoom.
  #render() {
    this.#stage.style.transform = this.#transform.toString();
    this.#boxes.replaceChildren();
    const outlines = this.#detections.map((detection) => {
      const corners = getCorners(detection).map((corner) => this.#transform.transformPoint(corner));
      this.#addShape("polygon", detection, { points: corners.map(({ x, y }) => `${x},${y}`).join(" ") });
      return new DOMQuad(...corners).getBounds();
    });
    // A caption never covers a box or another caption. In a pile, those without room are listed under the scan only.
    const occupied = [...outlines];
    const visible = new DOMRect(0, 0, this.#viewport.clientWidth, this.#viewport.clientHeight);
    this.#detections.forEach((detection, index) => {
      const outline = outlines[index];
      if (!intersects(outline, visible)) return;
      const text = this.#addShape("text", detection, {});
      text.textContent = formatDetection(detection);
      const width = text.getComputedTextLength() + 8;
      const left = Math.max(0, Math.min(outline.left - 1, visible.right - width));
      const bounds = [
        [left, outline.top - CAPTION_HEIGHT - 1],
        [left, outline.bottom + 1],
        [outline.right + 1, outline.top],
        [outline.left - width - 1, outline.top],
      ]
        .map(([x, y]) => new DOMRect(x, y, width, CAPTION_HEIGHT))
        .find((candidate) => contains(visible, candidate) && !occupied.some((other) => intersects(candidate, other)));
      if (!bounds) return text.remove();
      occupied.push(bounds);
      text.before(this.#addShape("rect", detection, { x: bounds.x, y: bounds.y, width, height: CAPTION_HEIGHT }));
      text.setAttribute("x", bounds.left + 4);
      text.setAttribute("y", bounds.bottom - 5);
    });
  }

  #addShape(tag, detection, attributes) {
    const shape = document.createElementNS(SVG_NAMESPACE, tag);
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    shape.style.setProperty("--class-color", detection.color);
    return this.#boxes.appendChild(shape);
  }
}
