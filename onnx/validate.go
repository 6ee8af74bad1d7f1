package onnx

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/safednn/safednn/internal/errs"
)

// The opsets. An older one is accepted for the operators that have not changed since.
const (
	firstOpset = 13
	lastOpset  = 29
)

const maxListed = 200

// findings collects what a file needs and the package lacks.
type findings struct {
	order  []string
	first  map[string]string // where each was found
	counts map[string]int
	opset  string // the one among them that is about the file's opset
}

func (u *findings) add(what, where string) {
	if u.counts[what] == 0 {
		u.order, u.first[what] = append(u.order, what), where
	}
	u.counts[what]++
}

func (u *findings) err() error {
	var lines, fixes []string
	for _, what := range u.order[:min(len(u.order), maxListed)] {
		line := what
		if n := u.counts[what]; n > 1 {
			line += fmt.Sprintf(" (at %.300q and %d more)", u.first[what], n-1)
		} else if u.first[what] != "" {
			line += fmt.Sprintf(" (at %.300q)", u.first[what])
		}
		lines = append(lines, line)
	}
	if len(u.order) > maxListed {
		lines = append(lines, fmt.Sprintf("and %d others", len(u.order)-maxListed))
	}
	if len(lines) == 0 {
		return nil
	}
	if u.counts[u.opset] > 0 {
		fixes = append(fixes, "Export the model with opset_version=18, or convert it in Python with onnx.version_converter.convert_version(model, 18)")
	}
	if u.counts[u.opset] == 0 || len(u.order) > 1 {
		fixes = append(fixes, "Export the model without the parts that are not supported, and do them in Go")
	}
	return errs.New(errs.ErrNotSupported, "it needs what is not supported: %s. %s", strings.Join(lines, "; "), strings.Join(fixes, ". "))
}

// validate gives each node its operator, or lists all that is not supported.
func (f *file) validate() error {
	u := findings{first: map[string]string{}, counts: map[string]int{}}
	u.opset = fmt.Sprintf("opset %d, where %d to %d is needed", f.opset, firstOpset, lastOpset)
	if f.opset > lastOpset {
		u.add(u.opset, "")
	}
	if f.sparse {
		u.add("sparse initializers", "")
	}
	for _, d := range slices.Concat(f.inputs, f.outputs) {
		if !d.isTensor {
			u.add("an input or output that is no tensor", d.Name)
		} else if d.DType == 0 {
			u.add(d.element.unsupported(), d.Name)
		}
	}
	for _, s := range f.initializers {
		if s.element.dtype() == 0 {
			u.add(s.element.unsupported(), s.name)
		}
	}
	for _, n := range f.nodes {
		n.operator = operators[n.kind]
		if n.operator != nil && f.opset < cmp.Or(n.since, firstOpset) { // its attributes were others then
			u.add(u.opset, n.label)
			continue
		}
		for _, what := range n.unsupported() {
			u.add(what, n.label)
		}
	}
	if err := u.err(); err != nil {
		return err
	}
	for _, n := range f.nodes {
		if err := n.checkComplete(); err != nil {
			return err
		}
	}
	return f.checkFolds()
}

func (n *node) unsupported() (found []string) {
	if n.operator == nil {
		return []string{fmt.Sprintf("the operator %.100q", n.kind)}
	}
	for i, name := range n.outputNames {
		if name != "" && i >= max(n.maxOutputs, 1) {
			found = append(found, fmt.Sprintf("%s with more outputs than %d", n.kind, max(n.maxOutputs, 1)))
			break
		}
	}
	for _, name := range slices.Sorted(maps.Keys(n.attributes)) {
		if what := n.unsupportedAttribute(name); what != "" {
			found = append(found, what)
		}
	}
	return found
}

func (n *node) unsupportedAttribute(name string) string {
	given, usual := n.attributes[name], n.defaults[name]
	if choices, ok := usual.(oneOf); ok {
		usual = choices[0]
		if reflect.TypeOf(given) == reflect.TypeOf(usual) && !slices.Contains(choices, given) {
			return fmt.Sprintf("%s with %s=%.60s", n.kind, name, fmt.Sprintf("%#v", given))
		}
	}
	if reflect.TypeOf(given) != reflect.TypeOf(usual) {
		return fmt.Sprintf("%s with the attribute %.60q", n.kind, name)
	}
	if s, ok := given.(*stored); ok && s.element.dtype() == 0 {
		return s.element.unsupported()
	}
	if to, ok := given.(int); ok && name == "to" && elementType(to).dtype() == 0 {
		return elementType(to).unsupported()
	}
	return ""
}

// checkComplete looks for a node that breaks ONNX's own rules.
func (n *node) checkComplete() error {
	needed := n.minInputs
	if n.maxInputs == many {
		needed = max(needed, len(n.inputNames))
	}
	if len(n.inputNames) < needed || len(n.inputNames) > max(n.minInputs, n.maxInputs) || slices.Contains(n.inputNames[:needed], "") {
		return damaged("%s %q has the wrong number of inputs, %d, or lacks one", n.kind, n.label, len(n.inputNames))
	}
	if n.required != "" && n.attributes[n.required] == nil {
		return damaged("%s %q lacks the attribute %s", n.kind, n.label, n.required)
	}
	if len(n.outputNames) == 0 || n.kind == "Constant" && len(n.attributes) != 1 {
		return damaged("%s %q has no one value to give", n.kind, n.label)
	}
	return nil
}
