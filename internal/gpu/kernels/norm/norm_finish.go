package norm

import (
	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/gpu/kernels/jit"
	"github.com/safednn/safednn/internal/op"
)

// Finish lowers the step with which a convolution that [op.Key.FinishesNorm] begins, as a forward norm's last pass.
func Finish(b *jit.Builder, k *op.Key) {
	seen, addresses := &op.Key{Kind: op.BatchNorm}, map[op.Slot]driver.Arg{}
	for s, from := range map[op.Slot]op.Slot{op.X: k.Kind.Input(), op.Residual: op.Term, op.Y: op.Finished, op.Signs: op.FinishedSigns, op.Scale: op.Scale, op.Shift: op.Shift} {
		seen.Operands[s], addresses[s] = k.Operands[from], jit.Operand(from)
	}
	x := &seen.Operands[op.X]
	n := norm{Builder: b, key: seen, dtype: x.DType, dy: op.DY, normTiling: tileNorm(seen, 1, x.Shape[1], b.Info.Multiprocessors)}
	b.Redirect(addresses, func() {
		n.pass("forward", n.affine(jit.Defines{"RESIDUAL": true, "RELU": k.Has(op.Rectified), "SIGNS": n.has(op.Signs),
			"SOURCE": "FROM_SCALE", "SCALED": k.Operands[op.Scale].Shape[0] > 1}))
	})
}
