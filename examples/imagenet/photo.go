package imagenet

import (
	"bytes"
	"errors"
	"fmt"
	"image"
	"image/color"
	"math"

	"github.com/disintegration/imaging"
)

const (
	// Size is the width and height of the network's input.
	Size = 224
	// MaxPixels is a limit for [Decode] that admits the photos of most cameras.
	MaxPixels = 52_000_000

	shortSide = 235 // before the crop, which keeps 95% of it
	maxAspect = 4
)

// ErrTooLarge is the error of a photo with more pixels than the limit.
var ErrTooLarge = errors.New("the photo is too large")

// Decode reads a JPEG or a PNG and returns the network's input: Size rows of Size pixels, each red, green and blue.
// It turns a JPEG upright by its EXIF orientation, and puts white behind what is transparent.
func Decode(file []byte, maxPixels int64) ([]byte, error) {
	header, format, err := image.DecodeConfig(bytes.NewReader(file))
	switch {
	case err != nil:
		return nil, fmt.Errorf("this is not a JPEG or PNG: %w", err)
	case format != "jpeg" && format != "png":
		return nil, fmt.Errorf("this is a %s, not a JPEG or PNG", format)
	case header.Width == 0 || header.Height == 0:
		return nil, fmt.Errorf("the %s has no pixels", format)
	case int64(header.Width)*int64(header.Height) > maxPixels:
		return nil, fmt.Errorf("%w: it has %d by %d pixels, and the limit is %d in all", ErrTooLarge, header.Width, header.Height, maxPixels)
	}
	photo, err := imaging.Decode(bytes.NewReader(file), imaging.AutoOrientation(true))
	if err != nil {
		return nil, fmt.Errorf("the %s is damaged: %w", format, err)
	}
	square := imaging.Overlay(imaging.New(Size, Size, color.White), centre(photo), image.Point{}, 1)
	pixels := make([]byte, 0, Size*Size*3)
	for i := 0; i < len(square.Pix); i += 4 {
		pixels = append(pixels, square.Pix[i:i+3]...)
	}
	return pixels, nil
}

// centre resizes a photo bicubically and crops its middle, with timm's rounding.
func centre(photo image.Image) *image.NRGBA {
	size := photo.Bounds().Size()
	short := min(size.X, size.Y)
	if max(size.X, size.Y) > maxAspect*short { // a thin strip would grow to gigabytes before the crop
		photo = imaging.CropCenter(photo, maxAspect*short, maxAspect*short)
		size = photo.Bounds().Size()
	}
	size = size.Mul(shortSide).Div(short)
	margin := func(side int) int { return int(math.RoundToEven(float64(side-Size) / 2)) }
	resized := imaging.Resize(photo, size.X, size.Y, imaging.CatmullRom)
	return imaging.Crop(resized, image.Rect(0, 0, Size, Size).Add(image.Pt(margin(size.X), margin(size.Y))))
}
