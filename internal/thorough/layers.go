package thorough

import (
	"strings"

	"github.com/safednn/safednn/internal/casefile"
	"github.com/safednn/safednn/internal/catalog"
	"github.com/safednn/safednn/internal/replay"
)

// layer is a case that is larger than the catalog's, in half precision and channels-last unless it says otherwise.
type layer struct {
	kernels []string // the families of ours that only tuning offers, and offers for it
	keys    string
}

// layers are each about the smallest that its kernels take on a GPU of up to 196 multiprocessors.
var layers = []layer{
	{[]string{"dot kernel"}, `"input": [2, 40, 3, 4], "weight": [8, 40, 3, 3], "padding": 1`},
	{[]string{"thin kernel", "thin weight kernel"}, `"input": [1, 8, 6, 20, 24], "weight": [16, 8, 3, 3, 3], "padding": 1,
		"dtype": "float32", "layout": "channels_first", "backward": true, "omit": ["dx"]`},
	{[]string{"mma kernel"}, `"input": [1, 256, 7, 7], "weight": [64, 256, 3, 3], "padding": 1`},
	{[]string{"pointwise kernel"}, `"input": [2, 64, 56, 56], "weight": [64, 64, 1, 1], "backward": true, "omit": ["y", "dweight"]`},
	{[]string{"gemm kernel"}, `"input": [2, 96, 28, 28], "weight": [128, 96, 1, 1], "epilogue": [{"fn": "gelu", "in": ["result"]}]`},
	{[]string{"depthwise kernel"}, `"input": [2, 96, 28, 28], "weight": [96, 1, 7, 7], "padding": 3, "groups": 96`},
	{[]string{"depthwise weight kernel"}, `"input": [2, 32, 20, 28], "weight": [32, 1, 7, 7], "padding": 3, "groups": 32,
		"backward": true, "omit": ["y", "dx"]`},
	{[]string{"stem kernel"}, `"input": [1, 3, 64, 64], "weight": [64, 3, 7, 7], "padding": 3, "stride": 2`},
	{[]string{"stem packed kernel", "stem weight kernel"}, `"input": [8, 3, 224, 224], "weight": [16, 3, 3, 3], "padding": 1, "stride": 2,
		"backward": true, "omit": ["dx"]`},
	{[]string{"tf32 weight kernel", "tf32 hopper kernel"}, `"input": [2, 64, 16, 16], "weight": [64, 64, 3, 3], "padding": 1,
		"dtype": "float32", "backward": true, "omit": ["y", "dx"]`},
	{[]string{"hopper kernel"}, `"input": [2, 64, 56, 56], "weight": [64, 64, 3, 3], "padding": 1, "backward": true, "omit": ["dweight"]`},
	{[]string{"sweep kernel", "sweep hopper kernel", "sweep weight kernel"}, `"input": [1, 16, 12, 56, 56], "weight": [16, 16, 3, 3, 3],
		"padding": 1, "backward": true, "omit": ["dx"]`},
	{[]string{"taps kernel", "taps weight kernel"}, `"input": [1, 1, 12, 56, 56], "weight": [16, 1, 3, 3, 3], "padding": 1,
		"backward": true, "omit": ["dx"]`},
	{[]string{"spread kernel"}, `"input": [2, 16, 24, 24], "weight": [32, 16, 2, 2], "stride": 2, "backward": true, "omit": ["y", "dweight"]`},
	{nil, `"op": "batchnorm", "input": [16, 16, 56, 56], "training": true, "backward": true, "residual": true, "relu": true`},
}

// needsHopper reports whether only sm_90 is offered a family of kernels.
func needsHopper(family string) bool { return strings.Contains(family, "hopper") }

// draw returns the layer with a random half type and bias. A forward pass alone may also get a ReLU or an epilogue.
func (l layer) draw(d catalog.Dice) *casefile.Case {
	keys := l.keys
	for key, value := range map[string]string{"op": casefile.Conv, "layout": "channels_last", "dtype": catalog.Choice(d, "float16", "bfloat16")} {
		if !strings.Contains(keys, `"`+key+`"`) {
			keys += `, "` + key + `": "` + value + `"`
		}
	}
	c, err := replay.Parse(strings.NewReader("{" + keys + "}"))
	if err != nil {
		panic(err)
	}
	c.Bias = d()
	if !c.Backward && c.Epilogue == nil {
		c.ReLU = d()
		c.Epilogue = catalog.Choice(d, nil, []casefile.Step{{Fn: "silu", In: []string{"result"}}})
	}
	return c
}
