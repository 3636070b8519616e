"""Scaling untrusted images."""

import base64
import io
import random
import struct
import zlib

import pytest
from PIL import Image

from santi.files.images import MAX_OUTPUT_BYTES, UnusableImageError, scale_image
from tests.support.images import encode_image


async def scale_and_decode(data):
    part = await scale_image(data)
    scaled = base64.b64decode(part.data_base64)
    image = Image.open(io.BytesIO(scaled))
    assert image.get_format_mimetype() == part.mime_type
    return image, scaled


def build_png_with_declared_size(width, height):
    data = encode_image(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "GIF", "WEBP"])
async def test_large_image_keeps_its_aspect_ratio_and_loses_trailing_bytes(format_name):
    data = encode_image(Image.new("RGB", (3136, 20), "white"), format_name)
    image, scaled = await scale_and_decode(data + b"dummy-secret")
    assert image.size == (1568, 10)
    assert b"dummy-secret" not in scaled


async def test_scan_markers_in_the_video_of_a_motion_photo_are_not_counted():
    thumbnail = encode_image(Image.new("RGB", (2, 2)), "JPEG")
    photo = encode_image(Image.new("RGB", (40, 10)), "JPEG", comment=thumbnail, progressive=True)
    image, _ = await scale_and_decode(photo + b"ftypmp42" + b"\xff\xda" * 200)
    assert image.size == (40, 10)
    with pytest.raises(UnusableImageError, match="JPEG scans"):
        await scale_image(photo[:-2] + b"\xff\xda" * 200 + photo[-2:])


@pytest.mark.parametrize(("size", "expected"), [((1, 4000), (1, 1568)), ((9000, 2), (1568, 1))])
async def test_narrow_image_keeps_one_pixel(size, expected):
    image, _ = await scale_and_decode(encode_image(Image.new("RGB", size)))
    assert image.size == expected


async def test_incompressible_image_fits_the_byte_limit():
    noise = Image.frombytes("RGBA", (600, 600), random.Random(0).randbytes(600 * 600 * 4))
    image, scaled = await scale_and_decode(encode_image(noise, compress_level=0))
    assert (image.format, image.size) == ("JPEG", (600, 600))
    assert len(scaled) <= MAX_OUTPUT_BYTES


async def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotated by 90 degrees.
    image, _ = await scale_and_decode(encode_image(Image.new("RGB", (40, 10)), "JPEG", exif=exif))
    assert image.size == (10, 40)


async def test_16_bit_values_are_scaled():
    image, _ = await scale_and_decode(encode_image(Image.new("I;16", (2, 2), 0x8000)))
    assert image.getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (build_png_with_declared_size(60_000, 60_000), "60000x60000 pixels"),
        (build_png_with_declared_size(1, 40_000_000), "1x40000000 pixels"),
        (encode_image(Image.new("RGB", (99, 99)))[:50], "not valid image/png"),
        (b"\xff\xd8\xff" + b"\xff\xda" * 101, "JPEG scans"),
        (b"<svg/>", "not PNG, JPEG"),
    ],
    ids=["area", "side", "truncated", "scans", "format"],
)
async def test_unusable_image_is_rejected_with_its_cause(data, cause):
    with pytest.raises(UnusableImageError, match=cause):
        await scale_image(data)
