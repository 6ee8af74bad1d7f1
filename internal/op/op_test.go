package op

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The known answers are those published with Random123.
func TestPhilox(t *testing.T) {
	assert.Equal(t, [4]uint32{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}, Philox(0, 0, 0))
	assert.Equal(t, [4]uint32{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}, Philox(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e))
}

func TestSamplesCoverTheEdgesAndLeaveNoLongGap(t *testing.T) {
	const count = 256
	for _, n := range []int{1, count, count + 1, 100_003, 1 << 40} {
		var positions []int
		for i := range count {
			positions = append(positions, SamplePosition(i, count, n, 7))
		}
		slices.Sort(positions)
		require.Equal(t, 0, positions[0])
		require.Equal(t, n-1, positions[count-1])
		for i := range count - 1 {
			require.LessOrEqual(t, positions[i+1]-positions[i], 2*(n/(count*7/8)+1))
		}
	}
}
