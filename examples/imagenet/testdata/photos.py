"""Writes the photos in this folder. It needs Pillow, scikit-image and timm."""

from pathlib import Path

import numpy as np
import skimage.data
import timm
from PIL import ExifTags, Image
from timm.data import create_transform, resolve_model_data_config

HERE = Path(__file__).parent


def cat() -> None:
    """Writes a real photo, and every seventh pixel of the square that timm takes from it, and its top five."""
    Image.fromarray(skimage.data.chelsea()).save(HERE / "cat.jpg", quality=85, subsampling=0)
    photo, model = Image.open(HERE / "cat.jpg"), timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = create_transform(**resolve_model_data_config(model))
    resize, crop = transform.transforms[:2]
    Image.fromarray(np.asarray(crop(resize(photo)))[::7, ::7]).save(HERE / "cat-timm.png")
    top = model(transform(photo)[None])[0].softmax(0).topk(5)
    lines = [f"{i:3d}  {p:.6f}\n" for i, p in zip(top.indices.tolist(), top.values.tolist(), strict=True)]
    (HERE / "cat-resnet18.txt").write_text("".join(lines))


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
