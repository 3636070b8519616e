"""Scales an untrusted image to what every provider accepts, in bounded time and memory."""

import base64
import io
import re
from collections.abc import Callable
from contextlib import suppress

import trio
lazy from PIL import (
    GifImagePlugin,
    Image,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from santi_contract.constants import IMAGE_SIGNATURES
from santi_estate.values import ImagePart

MAX_INPUT_BYTES = 32 * 1024 * 1024
MAX_OUTPUT_SIDE_PIXELS = 1568  # Providers scale larger images down themselves.
MAX_OUTPUT_BYTES = 1024 * 1024
_MAX_INPUT_PIXELS = 50_000_000
_MAX_INPUT_SIDE_PIXELS = 65_535
_MAX_JPEG_SCANS = 100  # The decoder makes a pass over the whole image for each scan.
_JPEG_SCAN_MARKER = b"\xff\xda"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_QUALITIES = (85, 60, 30, 10)
_DECODE_LIMITER = trio.CapacityLimiter(1)  # One decoded image in memory at a time.


class UnusableImageError(Exception):
    """The message is a clause that gives the cause."""


def detect_image_type(header: bytes) -> str | None:
    """Return the MIME type of a supported image from its first 12 bytes, or None."""
    matches = (name for name, pattern in IMAGE_SIGNATURES.items() if re.match(pattern, header))
    return next(matches, None)


async def scale_image(data: bytes) -> ImagePart:
    """Encode the first frame of `data` as PNG or JPEG, or raise `UnusableImageError`.

    A small image is encoded again too: that validates it, and removes metadata and trailing
    bytes, which secret masking does not cover.
    """
    if len(data) > MAX_INPUT_BYTES:
        raise UnusableImageError(f"it is over {MAX_INPUT_BYTES} bytes")
    mime_type = detect_image_type(data)
    if mime_type is None:
        raise UnusableImageError("it is not PNG, JPEG, GIF or WebP data")
    return await trio.to_thread.run_sync(
        _convert_image, data, mime_type, limiter=_DECODE_LIMITER, abandon_on_cancel=True
    )


def open_image(data: bytes, mime_type: str) -> Image.Image:
    """Parse only the header. Pillow raises many exception types for a malformed one."""
    # Not `Image.open`, which imports every plugin to find WebP and warns about large images.
    parsers: dict[str, Callable[[io.BytesIO], Image.Image]] = {
        "image/gif": GifImagePlugin.GifImageFile,
        "image/jpeg": JpegImagePlugin.JpegImageFile,
        "image/png": PngImagePlugin.PngImageFile,
        "image/webp": WebPImagePlugin.WebPImageFile,
    }
    return parsers[mime_type](io.BytesIO(data))


def _convert_image(data: bytes, mime_type: str) -> ImagePart:
    if mime_type == "image/jpeg" and data.count(_JPEG_SCAN_MARKER) > _MAX_JPEG_SCANS:
        data = _remove_jpeg_trailer(data)
        if data.count(_JPEG_SCAN_MARKER) > _MAX_JPEG_SCANS:
            raise UnusableImageError(f"it has over {_MAX_JPEG_SCANS} JPEG scans")
    try:
        image = _decode_scaled(open_image(data, mime_type))
    except UnusableImageError:
        raise
    except Exception as error:
        raise UnusableImageError(f"it is not valid {mime_type} data") from error
    if mime_type != "image/jpeg":  # Lossless if it fits, which keeps small text legible.
        encoded = _encode_image(image, "PNG")
        if len(encoded) <= MAX_OUTPUT_BYTES:
            return ImagePart("image/png", base64.b64encode(encoded).decode())
    opaque = Image.new("RGB", image.size, "white")
    opaque.paste(image, mask=image if image.mode == "RGBA" else None)
    for quality in _JPEG_QUALITIES:
        encoded = _encode_image(opaque, "JPEG", quality=quality)
        if len(encoded) <= MAX_OUTPUT_BYTES:
            break
    return ImagePart("image/jpeg", base64.b64encode(encoded).decode())


def _remove_jpeg_trailer(data: bytes) -> bytes:
    """A phone's motion photo has a video after the image, in which scan markers occur by chance."""
    with suppress(Exception):  # The header is malformed, or the end marker is missing.
        file = io.BytesIO(data)
        JpegImagePlugin.JpegImageFile(file)  # Reads past the EXIF thumbnail, to the first scan.
        return data[: data.index(_JPEG_END_MARKER, file.tell()) + len(_JPEG_END_MARKER)]
    return data


def _decode_scaled(image: Image.Image) -> Image.Image:
    """Return upright RGB or RGBA pixels within `MAX_OUTPUT_SIDE_PIXELS`, without metadata."""
    width, height = image.size
    if width * height > _MAX_INPUT_PIXELS or max(width, height) > _MAX_INPUT_SIDE_PIXELS:
        raise UnusableImageError(
            f"it is {width}x{height} pixels, over the limit of {_MAX_INPUT_PIXELS} pixels or "
            f"{_MAX_INPUT_SIDE_PIXELS} a side"
        )
    if image.mode == "I;16":  # `convert` would clip 16-bit values instead of scaling them.
        image = image.point(lambda value: value / 256)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if max(width, height) > min(width, height) * MAX_OUTPUT_SIDE_PIXELS:
        # `thumbnail` can round the short side down to 0.
        size = (MAX_OUTPUT_SIDE_PIXELS, 1) if width > height else (1, MAX_OUTPUT_SIDE_PIXELS)
        image = image.resize(size)
    image.thumbnail((MAX_OUTPUT_SIDE_PIXELS, MAX_OUTPUT_SIDE_PIXELS))
    image = ImageOps.exif_transpose(image)
    image.info.clear()
    return image


def _encode_image(image: Image.Image, format_name: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()
