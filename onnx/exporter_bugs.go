package onnx

import (
	"strings"

	"github.com/safednn/safednn/internal/errs"
)

// checkFoldedBiases looks for a file that keeps ONNX's rules, but is not the network that was exported. When onnxscript
// 0.5.6 folds a batch norm into a layer, it names the new bias after the layer's input, which may be renamed later.
// Of two layers that read one input, as beside a ResNet's shortcut, one then gets the other's bias.
// Later releases name it after the weight (microsoft/onnxscript#2680), and share it only where the values are equal.
func (f *file) checkFoldedBiases() error {
	isWeight := map[string]bool{}
	for _, s := range f.initializers {
		isWeight[s.name] = true
	}
	weights := map[[2]string]string{} // of the layer with this input and bias
	for _, n := range f.nodes {
		isLayer := n.kind == "Conv" || n.kind == "ConvTranspose" || n.kind == "Gemm"
		isRewritten := strings.HasPrefix(n.label, "node_"+n.kind+"_")
		if !isLayer || !isRewritten || len(n.inputNames) < 3 {
			continue
		}
		input, weight, bias := n.inputNames[0], n.inputNames[1], n.inputNames[2]
		namedAfter, isGenerated := strings.CutSuffix(bias, "_bias")
		if !isGenerated || isWeight[namedAfter] {
			continue
		}
		key := [2]string{input, bias}
		if other := weights[key]; other != "" && other != weight {
			return errs.New(errs.ErrArgument, "the file would give wrong results: an old onnxscript, such as 0.5.6, gave the layers of %.200q and %.200q "+
				"one bias, %.200q, when it folded their batch norms. Upgrade onnxscript and export again, or export with optimize=False", other, weight, bias)
		}
		weights[key] = weight
	}
	return nil
}
