package op

import (
	"fmt"
	"math"

	"github.com/x448/float16"
)

// DType is an element type. The zero value marks an absent operand.
type DType uint8

// The element types.
const (
	Float32 DType = iota + 1
	Float16
	BFloat16
	Float64
	Uint8
	Int32
	Int64
)

var dtypes = [...]struct {
	name string
	size int
}{
	Float32: {"float32", 4}, Float16: {"float16", 2}, BFloat16: {"bfloat16", 2}, Float64: {"float64", 8},
	Uint8: {"uint8", 1}, Int32: {"int32", 4}, Int64: {"int64", 8},
}

// Size returns the bytes of one element, or 0 for a value that is no dtype.
func (t DType) Size() int {
	if int(t) >= len(dtypes) {
		return 0
	}
	return dtypes[t].size
}

// IsFloat reports whether t is one of the four floating-point types.
func (t DType) IsFloat() bool { return t >= Float32 && t <= Float64 }

// String returns the name that PyTorch uses, such as "float32".
func (t DType) String() string {
	if t.Size() == 0 {
		return fmt.Sprintf("dtype(%d)", uint8(t))
	}
	return dtypes[t].name
}

// ParseDType is the inverse of String.
func ParseDType(name string) (DType, bool) {
	for t := Float32; t <= Int64; t++ {
		if t.String() == name {
			return t, true
		}
	}
	return 0, false
}

// Accumulator returns the type in which sums and statistics of t are kept.
func Accumulator(t DType) DType {
	if t == Float16 || t == BFloat16 {
		return Float32
	}
	return t
}

// Roundoff returns the largest relative error of rounding to the float type t.
func Roundoff(t DType) float64 {
	switch t {
	case Float16:
		return 0x1p-11
	case BFloat16:
		return 0x1p-8
	case Float32:
		return 0x1p-24
	default:
		return 0x1p-53
	}
}

// ToFloat16 rounds to the nearest float16, ties to even.
func ToFloat16(v float32) uint16 { return float16.Fromfloat32(v).Bits() }

// FromFloat16 widens a float16.
func FromFloat16(bits uint16) float32 { return float16.Frombits(bits).Float32() }

// ToBFloat16 rounds to the nearest bfloat16, ties to even.
func ToBFloat16(v float32) uint16 {
	bits := math.Float32bits(v)
	if math.IsNaN(float64(v)) {
		return 0x7fc0
	}
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

// FromBFloat16 widens a bfloat16.
func FromBFloat16(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) }
