package main

import (
	"bytes"
	"fmt"
	"image"
	"image/color"
	"image/draw"
	"image/png"
	"math"
	"os"
	"slices"

	"golang.org/x/image/font"
	"golang.org/x/image/font/basicfont"
	"golang.org/x/image/math/fixed"
)

// plot draws the loss against the step. Each column of pixels shows the mean of its steps.
func plot(path string, losses []float32) error {
	if len(losses) == 0 {
		return nil
	}
	img, frame := image.NewRGBA(image.Rect(0, 0, 800, 450)), image.Rect(60, 40, 760, 400)
	fill := func(r image.Rectangle, c color.Color) {
		draw.Draw(img, r, image.NewUniform(c), image.Point{}, draw.Src)
	}
	label := func(x, y int, text string) { // centred on x
		d := font.Drawer{Dst: img, Src: image.Black, Face: basicfont.Face7x13, Dot: fixed.P(x, y)}
		d.Dot.X -= d.MeasureString(text) / 2
		d.DrawString(text)
	}
	columns := make([]float64, frame.Dx())
	for x := range columns {
		first := x * len(losses) / len(columns)
		columns[x] = mean(losses[first:max(first+1, (x+1)*len(losses)/len(columns))])
	}
	top := math.Floor(2*slices.Max(columns)+1) / 2
	height := func(loss float64) int { return frame.Max.Y - int(loss/top*float64(frame.Dy())) }

	fill(img.Bounds(), color.White)
	const ticks = 5
	for i := range ticks + 1 {
		loss, step := top*float64(i)/ticks, len(losses)*i/ticks
		fill(image.Rect(frame.Min.X, height(loss), frame.Max.X, height(loss)+1), color.Gray{Y: 220})
		label(frame.Min.X-25, height(loss)+4, fmt.Sprintf("%.1f", loss))
		label(frame.Min.X+frame.Dx()*step/len(losses), frame.Max.Y+18, fmt.Sprint(step))
	}
	label(img.Bounds().Dx()/2, frame.Min.Y-16, "training loss")
	label(img.Bounds().Dx()/2, frame.Max.Y+38, "step")
	for x, loss := range columns {
		a, b := height(columns[max(x-1, 0)]), height(loss)
		fill(image.Rect(frame.Min.X+x, min(a, b)-1, frame.Min.X+x+1, max(a, b)+1), color.RGBA{R: 30, G: 100, B: 180, A: 255})
	}

	var file bytes.Buffer
	if err := png.Encode(&file, img); err != nil {
		return err
	}
	return os.WriteFile(path, file.Bytes(), 0o666)
}

func mean(values []float32) float64 {
	sum := 0.0
	for _, v := range values {
		sum += float64(v)
	}
	return sum / float64(max(len(values), 1))
}
