package onnx

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/safednn/safednn/cudnn"
	f "github.com/safednn/safednn/internal/testing/onnxfile"
	"github.com/safednn/safednn/internal/testing/testdev"
	"github.com/safednn/safednn/tensor"
)

func TestWronglyFoldedNormsAreNamed(t *testing.T) {
	s := testdev.Open(t, "cpu")
	for kind, shape := range map[string][]int{"Conv": {1, 1, 1}, "ConvTranspose": {1, 1, 1}, "Gemm": {1, 1}} {
		oldFold := f.Field(3, "node_"+kind+"_7")
		rewritten := func(rule string) f.Part {
			return slices.Concat(oldFold, f.Field(9, slices.Concat(f.Field(1, "pkg.onnxscript.rewriter.rule_name"), f.Field(2, rule))))
		}
		newFold, otherRule, plain := rewritten("FuseBatchNormInto"+kind), rewritten("FuseConvPad"), f.Field(3, "layer")
		file := func(first string, madeBy f.Part, second string, secondMadeBy f.Part) []byte {
			return oneToOne(f.Node("a = "+kind+" x "+first, madeBy), f.Node("b = "+kind+" x "+second, secondMadeBy), f.Node("y = Add a b"),
				f.Floats("v", []float32{2}, shape...), f.Floats("w", []float32{3}, shape...), f.Floats("own", []float32{100}, 1),
				f.Floats("x_bias", []float32{10}, 1), f.Floats("renamed_bias", []float32{10}, 1), f.Floats("v_bias", []float32{1000}, 1))
		}

		for sign, data := range map[string][]byte{
			`"v" and "w" have one bias, "x_bias"`:       file("v x_bias", oldFold, "w x_bias", oldFold),
			`"v" and "w" have one bias, "renamed_bias"`: file("v renamed_bias", oldFold, "w renamed_bias", oldFold),
			`"v" is used twice`:                         file("v x_bias", oldFold, "v", oldFold),
			`"w" is used twice`:                         file("w own", plain, "w own", newFold),
			`needs "gone_bias"`:                         file("v gone_bias", oldFold, "w", oldFold),
			`needs "v_1"`:                               file("v v_bias", newFold, "v_1", plain),
		} {
			_, err := openData(t.Context(), s, data)
			require.ErrorIs(t, err, cudnn.ErrArgument, "%s: %s", kind, sign)
			assert.Regexp(t, "onnxscript before 0.7.*"+sign+".*optimize=False", err.Error())
		}

		for want, data := range map[float64][]byte{
			25:   file("v x_bias", plain, "w x_bias", plain),     // the network itself shares a bias
			104:  file("v own", otherRule, "v", otherRule),       // or a weight
			2005: file("v v_bias", newFold, "w v_bias", newFold), // two biases were equal
			205:  file("v own", oldFold, "w own", oldFold),
			115:  file("v x_bias", oldFold, "w own", oldFold),
			24:   file("v x_bias", oldFold, "v x_bias", oldFold),
			15:   file("v", oldFold, "w x_bias", oldFold),
		} {
			assert.Equal(t, []float64{want}, values(t, s, run(t, s, mustOpen(t, s, data), tensor.FromSlice(s, []float32{1}, shape...))), kind)
		}
	}
}
