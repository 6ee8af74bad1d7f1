//go:build linux

package driver

// #include "bridge.h"
import "C"

import "unsafe"

func (c *context) BeginCapture(s Stream) error {
	return check(C.go_cuStreamBeginCapture_v2(c.handle, C.CUstream(s), C.CU_STREAM_CAPTURE_MODE_RELAXED))
}

func (c *context) EndCapture(s Stream) (Graph, error) {
	var g C.CUgraph
	err := check(C.go_cuStreamEndCapture(c.handle, C.CUstream(s), &g))
	return Graph(g), err
}

func (c *context) Branch(parts []Graph, after [][]int) (Graph, error) {
	var g C.CUgraph
	if err := check(C.go_cuGraphCreate(c.handle, &g, 0)); err != nil {
		return 0, err
	}
	nodes := make([]C.CUgraphNode, len(parts))
	for i, part := range parts {
		var earlier []C.CUgraphNode
		for _, k := range after[i] {
			earlier = append(earlier, nodes[k])
		}
		added := C.go_cuGraphAddChildGraphNode(c.handle, &nodes[i], g, unsafe.SliceData(earlier), C.size_t(len(earlier)), C.CUgraph(part))
		if err := check(added); err != nil {
			_ = c.DestroyGraph(Graph(g)) // the first error is the cause
			return 0, err
		}
	}
	return Graph(g), nil
}

func (c *context) KernelNames(g Graph) ([]string, error) {
	if !C.names_kernels() {
		return nil, nil
	}
	var count C.size_t
	if err := check(C.go_cuGraphGetNodes(c.handle, C.CUgraph(g), nil, &count)); err != nil || count == 0 {
		return nil, err
	}
	nodes := make([]C.CUgraphNode, count)
	if err := check(C.go_cuGraphGetNodes(c.handle, C.CUgraph(g), &nodes[0], &count)); err != nil {
		return nil, err
	}
	var names []string
	for _, node := range nodes {
		more, err := c.kernelsOf(node)
		if err != nil {
			return nil, err
		}
		names = append(names, more...)
	}
	return names, nil
}

func (c *context) kernelsOf(node C.CUgraphNode) ([]string, error) {
	var kind C.CUgraphNodeType
	if err := check(C.go_cuGraphNodeGetType(c.handle, node, &kind)); err != nil {
		return nil, err
	}
	switch kind {
	case C.CU_GRAPH_NODE_TYPE_GRAPH:
		var child C.CUgraph
		if err := check(C.go_cuGraphChildGraphNodeGetGraph(c.handle, node, &child)); err != nil {
			return nil, err
		}
		return c.KernelNames(Graph(child))
	case C.CU_GRAPH_NODE_TYPE_KERNEL:
		var params C.CUDA_KERNEL_NODE_PARAMS_v2
		if err := check(C.go_cuGraphKernelNodeGetParams_v2(c.handle, node, &params)); err != nil {
			return nil, err
		}
		var name *C.char
		var named C.outcome
		if params._func != 0 {
			named = C.go_cuFuncGetName(c.handle, &name, params._func)
		} else {
			named = C.go_cuKernelGetName(c.handle, &name, params.kern)
		}
		return []string{C.GoString(name)}, check(named)
	}
	return nil, nil
}

func (c *context) Instantiate(g Graph) (Executable, error) {
	var x C.CUgraphExec
	err := check(C.go_cuGraphInstantiateWithFlags(c.handle, &x, C.CUgraph(g), 0))
	return Executable(x), err
}

func (c *context) DestroyGraph(g Graph) error {
	return check(C.go_cuGraphDestroy(c.handle, C.CUgraph(g)))
}

func (c *context) DestroyExecutable(x Executable) error {
	return check(C.go_cuGraphExecDestroy(c.handle, C.CUgraphExec(x)))
}
