package jit

import (
	"fmt"
	"strings"

	"github.com/safednn/safednn/internal/driver"
	"github.com/safednn/safednn/internal/op"
)

// TensorMap is a map with its tensor's address, which is aligned to 16 bytes.
type TensorMap struct {
	driver.TensorMap
	Address driver.Arg
}

// WarpgroupProduct returns a header for [Launch.Generated] with the one instruction that has a form for each width:
//
//	void start_product(float (&sum)[columns / 2], uint64 a, uint64 b, bool add)
//
// It starts the product of a 64×16 and a 16×columns matrix of a half type, whose descriptors are a and b: see hopper.cuh.
// Neighbours in memory are terms of one sum, but in a transposed b they are columns.
func WarpgroupProduct(t op.DType, columns int, transposed bool) string {
	instruction, sums := productStart(t, columns)
	n := columns / 2
	return fmt.Sprintf(`DEVICE void start_product(float (&sum)[%d], uint64 a, uint64 b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %%%d, 0; %s, %%%d, %%%d, add, 1, 1, 0, %d; }" : %s : "l"(a), "l"(b), "r"((int)add));
}
`, n, n+2, instruction, n, n+1, Bit(transposed), sums)
}

// RegisterProduct is [WarpgroupProduct] for a product that is always added, and whose a is that of mma_16x8x16:
//
//	void start_product(float (&sum)[columns / 2], const uint32 (&a)[4], uint64 b)
func RegisterProduct(t op.DType, columns int) string {
	instruction, sums := productStart(t, columns)
	n := columns / 2
	return fmt.Sprintf(`DEVICE void start_product(float (&sum)[%d], const uint32 (&a)[4], uint64 b) {
  asm volatile("%s, {%%%d, %%%d, %%%d, %%%d}, %%%d, 1, 1, 1, 0;" : %s : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
`, n, instruction, n, n+1, n+2, n+3, n+4, sums)
}

// productStart returns the instruction as far as its sums, and those as operands of asm.
func productStart(t op.DType, columns int) (instruction, sums string) {
	var names, operands []string
	for i := range columns / 2 {
		names, operands = append(names, fmt.Sprint("%", i)), append(operands, fmt.Sprintf(`"+f"(sum[%d])`, i))
	}
	element := map[op.DType]string{op.Float16: "f16", op.BFloat16: "bf16"}[t]
	return fmt.Sprintf("wgmma.mma_async.sync.aligned.m64n%dk16.f32.%s.%[2]s {%s}", columns, element, strings.Join(names, ",")), strings.Join(operands, ", ")
}
