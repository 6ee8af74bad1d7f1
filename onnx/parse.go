package onnx

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/safednn/safednn/internal/errs"
)

// The numbers in this file's switches are those of the fields in ONNX's messages.

// maxItems bounds the nodes of a graph, and likewise its initializers, its inputs and its outputs.
const maxItems = 1 << 16

// file is what an ONNX file says.
type file struct {
	opset           int
	nodes           []*node
	initializers    []*stored
	inputs, outputs []declaration
	sparse          bool // it has sparse initializers
}

// declaration is an input or an output of the graph.
type declaration struct {
	Port
	element  elementType
	isTensor bool
}

// otherAttribute is the value of an attribute of a type that no supported operator has, such as a graph.
type otherAttribute struct{}

func parse(source io.ReaderAt, size int64) (*file, error) {
	d, f := &decoder{source: source, size: size}, new(file)
	var hasGraph, hasOpset bool
	for part := range d.root().fields {
		switch part.number {
		case 7:
			hasGraph = true
			f.parseGraph(part)
		case 8:
			hasOpset = true
			f.parseOpset(part)
		}
	}
	if d.err == nil && hasGraph && hasOpset {
		return f, nil
	}
	if cause := mistakenFor(d.read(0, min(size, 64))); cause != "" {
		return nil, errs.New(errs.ErrArgument, "%s", cause)
	}
	return nil, cmp.Or(d.err, damaged("it lacks its graph or its opset"))
}

// mistakenFor says what a file that is no model is instead, if its start shows that.
func mistakenFor(start []byte) string {
	switch text := bytes.TrimLeft(start, "\ufeff \t\r\n"); {
	case len(start) == 0:
		return "the file is empty: export or download it again"
	case isPointer(start):
		return "the file is a Git LFS pointer, not the model: fetch that with git lfs pull"
	case bytes.HasPrefix(start, []byte("PK\x03\x04")):
		return "the file is a zip archive, as PyTorch's checkpoints are: unpack it, or export the model with torch.onnx.export"
	case bytes.HasPrefix(start, []byte("\x1f\x8b")):
		return "the file is compressed with gzip: unpack it"
	case bytes.HasPrefix(text, []byte("<")):
		return "the file is a web page: download the raw file, not the page that shows it"
	case start[0] != 1<<3 || len(start) > 9 && string(start[7:9]) == "\x00{": // a model starts with the number in field 1
		return "the file is not an ONNX model: export one with torch.onnx.export, or read weights alone with nn.Load"
	}
	return ""
}

func isPointer(start []byte) bool { return bytes.Contains(start, []byte("version https://git-lfs")) }

func isStandard(domain string) bool { return domain == "" || domain == "ai.onnx" }

func (f *file) parseOpset(message field) {
	domain, version := "", 0
	for part := range message.fields {
		switch part.number {
		case 1:
			domain = part.text()
		case 2:
			version = part.int()
		}
	}
	if isStandard(domain) {
		f.opset = version
	}
}

func (f *file) parseGraph(message field) {
	for part := range message.fields {
		switch part.number {
		case 1:
			f.nodes = append(f.nodes, parseNode(part, len(f.nodes)))
		case 5:
			f.initializers = append(f.initializers, parseTensor(part))
		case 11:
			f.inputs = append(f.inputs, parseDeclaration(part))
		case 12:
			f.outputs = append(f.outputs, parseDeclaration(part))
		case 15:
			f.sparse = true
		}
		if max(len(f.nodes), len(f.initializers), len(f.inputs), len(f.outputs)) > maxItems {
			message.fail(errs.New(errs.ErrArgument, "the model has over %d nodes, initializers, inputs or outputs, which is the limit", maxItems))
		}
	}
}

func parseNode(message field, position int) *node {
	n, domain, module := &node{attributes: attributes{}}, "", ""
	for part := range message.fields {
		switch part.number {
		case 1:
			n.inputNames = append(n.inputNames, part.text())
		case 2:
			n.outputNames = append(n.outputNames, part.text())
		case 3:
			n.label = part.text()
		case 4:
			n.kind = part.text()
		case 5:
			name, value := parseAttribute(part)
			n.attributes[name] = value
		case 7:
			domain = part.text()
		case 9:
			n.hasMetadata = true
			switch key, value := part.entry(); key {
			case "pkg.torch.onnx.name_scopes":
				module = innermostModule(value)
			case "pkg.onnxscript.rewriter.rule_name":
				n.rewrittenBy = value
			}
		}
	}
	if !isStandard(domain) {
		n.kind = domain + "." + n.kind
	}
	if n.label == "" {
		n.label = fmt.Sprint("node ", position)
	}
	if module != "" { // the TorchScript exporter has the module in the name
		n.label += " in " + module
	}
	n.label = fmt.Sprintf("%.300s", n.label)
	return n
}

// innermostModule takes "layer1.0" from PyTorch's list "['layer1', 'layer1.0', 'conv2d']", whose last entry is the call.
func innermostModule(scopes string) string {
	modules := scopes[:max(strings.LastIndex(scopes, "', '"), 0)]
	return modules[strings.LastIndex(modules, "'")+1:]
}

// parseAttribute returns a float64, an int, a string, a *stored, a []float64, an []int or an otherAttribute.
func parseAttribute(message field) (name string, value any) {
	var (
		kind, integer int
		float         float64
		text          string
		floats        []float64
		integers      = []int{}
		tensor        = new(stored)
	)
	for part := range message.fields {
		switch part.number {
		case 1:
			name = part.text()
		case 2:
			part.is(protowire.Fixed32Type)
			float = toFloat(part.bits)
		case 3:
			integer = part.int()
		case 4:
			text = part.text()
		case 5:
			tensor = parseTensor(part)
		case 7:
			part.each(protowire.Fixed32Type, func(bits uint64) { floats = append(floats, toFloat(bits)) })
		case 8:
			integers = part.appendInts(integers)
		case 20:
			kind = part.int()
		}
	}
	byKind := [...]any{1: float, 2: integer, 3: text, 4: tensor, 6: floats, 7: integers}
	if kind < 0 || kind >= len(byKind) || byKind[kind] == nil {
		return name, otherAttribute{}
	}
	return name, byKind[kind]
}

func parseDeclaration(message field) (d declaration) {
	for part := range message.fields {
		switch part.number {
		case 1:
			d.Name = part.text()
		case 2:
			for kind := range part.fields {
				if kind.number == 1 {
					d.parseTensorType(kind)
				}
			}
		}
	}
	return d
}

func (d *declaration) parseTensorType(message field) {
	d.isTensor = true
	for part := range message.fields {
		switch part.number {
		case 1:
			d.element = elementType(part.int())
			d.DType = d.element.dtype()
		case 2:
			d.Shape = []int{}
			for axis := range part.fields {
				d.parseAxis(axis)
			}
		}
	}
}

func (d *declaration) parseAxis(message field) {
	size, symbol := -1, ""
	for part := range message.fields {
		switch part.number {
		case 1:
			size = max(part.int(), -1)
		case 2:
			symbol = part.text()
		}
	}
	d.Shape, d.Symbols = append(d.Shape, size), append(d.Symbols, symbol)
}
