package onnx

import (
	"fmt"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/errs"
)

// checkFolds looks for the damage that onnxscript does before 0.7, when it folds batch norms into layers for PyTorch's
// newer exporter. Most such files keep ONNX's rules, but are not the network that was exported.
func (f *file) checkFolds() error {
	var layers, folded []*node
	for _, n := range f.nodes {
		if n.kind == "Conv" || n.kind == "ConvTranspose" || n.kind == "Gemm" {
			layers = append(layers, n)
			if n.isFolded() {
				folded = append(folded, n)
			}
		}
	}
	if folded == nil {
		return nil
	}
	names := f.valueNames()
	for _, sign := range []string{foldedForOneCall(layers, folded), sharedBias(folded, names), lostOperand(layers, names)} {
		if sign != "" {
			return errs.New(errs.ErrArgument, "the file may give wrong results, as onnxscript before 0.7 can fold batch norms wrongly: %s. "+
				"Upgrade onnxscript and export again, or export with optimize=False", sign)
		}
	}
	return nil
}

// isFolded reports whether onnxscript folded a batch norm into the layer. Before 0.5.7 it did not record the rule, and
// the new node has no metadata.
func (n *node) isFolded() bool {
	if len(n.inputNames) < 3 || n.inputNames[2] == "" {
		return false
	}
	return strings.Contains(n.rewrittenBy, "FuseBatchNormInto") || !n.hasMetadata && strings.HasPrefix(n.label, "node_"+n.kind+"_")
}

func (f *file) valueNames() map[string]bool {
	names := map[string]bool{}
	for _, s := range f.initializers {
		names[s.name] = true
	}
	for _, d := range f.inputs {
		names[d.Name] = true
	}
	for _, n := range f.nodes {
		for _, name := range n.outputNames {
			names[name] = true
		}
	}
	return names
}

// foldedForOneCall finds a layer that is called twice, where the norm of one call went into the weight of both.
func foldedForOneCall(layers, folded []*node) string {
	hasNorm := map[string]bool{}
	for _, n := range folded {
		hasNorm[n.inputNames[1]] = true
	}
	i := slices.IndexFunc(layers, func(n *node) bool { return hasNorm[n.inputNames[1]] && !n.isFolded() })
	if i < 0 {
		return ""
	}
	return fmt.Sprintf("the weight %.200q is used twice, but was folded for only one use", layers[i].inputNames[1])
}

// sharedBias finds two layers that read one input, as beside a ResNet's shortcut, where one got the other's bias: 0.5.6
// names a new bias after the input, which may be renamed later. Later releases name it after the weight
// (microsoft/onnxscript#2680), and share it only where the values are equal.
func sharedBias(folded []*node, names map[string]bool) string {
	weights := map[[2]string]string{} // of the layer with this input and bias
	for _, n := range folded {
		input, weight, bias := n.inputNames[0], n.inputNames[1], n.inputNames[2]
		namedAfter, isNew := strings.CutSuffix(bias, "_bias")
		if !isNew || namedAfter != input && names[namedAfter] {
			continue
		}
		key := [2]string{input, bias}
		if other := weights[key]; other != "" && other != weight {
			return fmt.Sprintf("the layers of %.200q and %.200q have one bias, %.200q", other, weight, bias)
		}
		weights[key] = weight
	}
	return ""
}

// lostOperand finds a weight or a bias that was dropped from the file when two had one name.
func lostOperand(layers []*node, names map[string]bool) string {
	for _, n := range layers {
		for _, name := range n.inputNames[1:] {
			if name != "" && !names[name] {
				return fmt.Sprintf("%q needs %.200q, which the file lacks", n.label, name)
			}
		}
	}
	return ""
}
