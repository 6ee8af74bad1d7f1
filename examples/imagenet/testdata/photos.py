"""Writes the photos in this folder. It needs Pillow, scikit-image and timm."""

from pathlib import Path

import numpy as np
import skimage.data
from PIL import ExifTags, Image
from timm.data import create_transform

HERE = Path(__file__).parent


def cat() -> None:
    """Writes a real photo, and every seventh pixel of the square that timm takes from it."""
    Image.fromarray(skimage.data.chelsea()).save(HERE / "cat.jpg", quality=85, subsampling=0)
    resize, crop = create_transform(224, interpolation="bicubic", crop_pct=0.95).transforms[:2]
    Image.fromarray(np.asarray(crop(resize(Image.open(HERE / "cat.jpg"))))[::7, ::7]).save(HERE / "cat-timm.png")


def quarters() -> None:
    """Writes one picture in many encodings: red and green quarters above blue and white ones."""
    colours = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (255, 255, 255)]], np.uint8)
    picture = Image.fromarray(colours.repeat(32, 0).repeat(48, 1))
    picture.save(HERE / "colour-progressive.jpg", quality=95, progressive=True)
    picture.convert("CMYK").save(HERE / "colour-cmyk.jpg", quality=95)
    picture.quantize(4).save(HERE / "colour-palette.png")

    clear = picture.convert("RGBA")
    clear.paste((0, 0, 0, 0), (48, 32, 96, 64))
    clear.save(HERE / "colour-alpha.png")

    for orientation, turn in (2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        picture.transpose(Image.Transpose[turn]).save(HERE / f"colour-exif{orientation}.jpg", quality=95, exif=exif)

    grey = picture.convert("L")
    grey.save(HERE / "grey.jpg", quality=95)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(HERE / "grey-16bit.png")


if __name__ == "__main__":
    cat()
    quarters()
