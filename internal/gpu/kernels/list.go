package kernels

import (
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
)

// list lowers the operations on a list of parameters. They share the Params of cuda/list.cuh.
func (b *builder) list(k *op.Key) {
	if k.Items == 0 && k.Kind != op.SumSquares {
		return
	}
	items := make([]driver.Arg, op.MaxItems*ItemWords)
	for i := range min(k.Items, op.MaxItems) * ItemWords {
		items[i].Slot = SlotItems + i
	}
	blocks := b.resident(4) // one wave of the largest kernel
	run := func(main launch, after string, option op.Flag, partials any) {
		params := []any{scalar(0), scalar(1), scalar(2), scalar(3), optionalOperand(k, op.State), driver.Arg{Slot: SlotFlag},
			partials, blocks, k.Has(option), k.Items, items}
		b.launch(main.cover(blocks*blockThreads), params...)
		if after != "" {
			b.launch(main.then(after), params...)
		}
	}
	d := defines{"ELEMENT": k.ItemType}
	switch k.Kind {
	case op.ScaleGrads:
		run(launch{file: "grads.cu", name: "safednn_scale_grads", defines: d}, "", 0, 0)
	case op.SumSquares:
		run(launch{file: "grads.cu", name: "safednn_sum_squares", defines: d}, "safednn_sum_squares_finish", op.Accumulate, b.reserve(8*blocks))
	default:
		option := op.Nesterov
		if d["ADAM"] = k.Kind == op.Adam; k.Kind == op.Adam {
			option = op.Decoupled
		}
		run(launch{file: "optimize.cu", name: "safednn_optimize", defines: d}, "safednn_count_steps", option, 0)
	}
}
