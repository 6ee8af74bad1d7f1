// Package imagenet classifies photos with a pretrained ResNet, as timm does.
package imagenet

import (
	"cmp"
	_ "embed"
	"errors"
	"slices"
	"strings"

	"github.com/safednn/safednn/cudnn"
	"github.com/safednn/safednn/examples/resnet"
	"github.com/safednn/safednn/nn"
	"github.com/safednn/safednn/tensor"
)

// Classifier is a network with the scaling of its input. It serves any number of goroutines.
type Classifier struct {
	network         *nn.Sequential
	mean, deviation *tensor.Tensor
	dtype           tensor.DType
}

// Load reads a ResNet's weights onto a stream's device: as float16 on a GPU, and as float32 on the CPU.
func Load(s *cudnn.Stream, path string) (*Classifier, error) {
	c := &Classifier{dtype: tensor.Float16}
	if s.Device().String() == "cpu" {
		c.dtype = tensor.Float32
	}
	var err error
	if c.network, err = resnet.Load(s, path, c.dtype); err != nil {
		return nil, err
	}
	c.mean = tensor.FromSlice(s, []float32{0.485 * 255, 0.456 * 255, 0.406 * 255}, 3, 1, 1)
	c.deviation = tensor.FromSlice(s, []float32{0.229 * 255, 0.224 * 255, 0.225 * 255}, 3, 1, 1)
	if err := cmp.Or(c.mean.Err(), c.deviation.Err()); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Probabilities takes uint8 pixels [N Size Size 3] to float32 [N classes].
// If a step fails, the result carries that step's error.
func (c *Classifier) Probabilities(sc *cudnn.Scope, pixels *tensor.Tensor) *tensor.Tensor {
	x := tensor.Cast(sc, pixels.Permute(0, 3, 1, 2), tensor.Float32) // N, C, H, W, and channels-last
	x = nn.Div(sc, nn.Sub(sc, x, c.mean), c.deviation)
	logits := c.network.Forward(sc, tensor.Cast(sc, x, c.dtype))
	return nn.Softmax(sc, tensor.Cast(sc, logits, tensor.Float32), 1)
}

// Close frees the weights.
func (c *Classifier) Close() error {
	c.mean.Free()
	c.deviation.Free()
	return c.network.Close()
}

//go:embed classes.txt
var classes string

var names = strings.Split(strings.TrimSpace(classes), "\n")

// Prediction is one class that a photo may show.
type Prediction struct {
	Class       int     `json:"class"`
	Name        string  `json:"name,omitempty"` // empty unless the network has ImageNet's 1,000 classes
	Probability float32 `json:"probability"`
}

// Top returns the k likeliest classes, best first.
func Top(probabilities []float32, k int) []Prediction {
	top := make([]Prediction, 0, k+1)
	for class, p := range probabilities {
		place := len(top)
		for place > 0 && top[place-1].Probability < p {
			place--
		}
		prediction := Prediction{Class: class, Probability: p}
		if len(probabilities) == len(names) {
			prediction.Name = names[class]
		}
		top = slices.Insert(top, place, prediction)[:min(len(top)+1, k)]
	}
	return top
}
